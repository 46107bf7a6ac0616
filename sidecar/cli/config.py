"""`headway config check`."""

import os
from pathlib import Path

import click

from sidecar.config import load_settings


@click.group("config")
def command() -> None:
    """Work with a configuration file."""


@command.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print every setting in force, with secrets hidden.")
def check(file: Path, as_json: bool) -> None:
    """Check FILE as `serve` would read it, and name the line and the fix for each fault."""
    settings = load_settings(file, {}, os.environ)
    if as_json:
        click.echo(settings.model_dump_json(indent=2, by_alias=True))
        return
    keys = sum(len(tenant.keys) for tenant in settings.tenants)
    counts = {
        "backends": len(settings.backends),
        "tenants": len(settings.tenants),
        "keys": keys,
        "rules": len(settings.rules),
    }
    click.echo(
        f"OK: policy {settings.policy}, {', '.join(f'{name} {count}' for name, count in counts.items())}"
    )
