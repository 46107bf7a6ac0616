"""Builds the settings. Flags beat `HEADWAY_*` variables, which beat the file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from sidecar.config.settings import Settings


class ConfigError(Exception):
    """One line that names the setting and the cause."""


def load_settings(file: Path | None, flags: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    values = (_read(file) if file else {}) | _from_environment(environ) | dict(flags)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        setting = ".".join(map(str, first["loc"]))
        raise ConfigError(f"{setting}: {first['msg'].removeprefix('Value error, ')}") from None


def _read(file: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{file}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{file}: expected `setting: value` lines")
    return values


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name in Settings.model_fields:
        if value := environ.get(f"HEADWAY_{name.upper()}"):
            values[name] = value.split(",") if name == "allowed_hosts" else value
    if urls := environ.get("HEADWAY_BACKEND"):
        values["backends"] = [{"url": url} for url in urls.split(",")]
    return values
