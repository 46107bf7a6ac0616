"""`headway serve`."""

from typing import Any

import click

from sidecar.app import Headway, run
from sidecar.cli.errors import BadInput
from sidecar.cli.options import proxy_options, settings_from
from sidecar.config import ConfigError, Settings
from sidecar.logs import Log


@click.command("serve")
@proxy_options
def command(**flags: Any) -> None:
    """Run the proxy. Flags beat HEADWAY_* variables, which beat the configuration file."""
    settings = settings_from(flags)
    with Log().installed() as log:
        try:
            run(_serve(settings, log))
        except ConfigError as error:
            raise BadInput(str(error)) from None


async def _serve(settings: Settings, log: Log) -> None:
    headway = Headway(settings, on_record=lambda record: log.write("info", "request", record.log_fields()))
    async with headway:
        log.write(
            "info",
            "listening",
            {"url": headway.url, "admin_url": headway.admin_url, "policy": settings.policy},
        )
        await headway.run_until_signal()
