"""Builds the settings. Flags beat `HEADWAY_*` variables, which beat the file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sidecar.config.document import Document
from sidecar.config.errors import ConfigError, dotted, explain
from sidecar.config.fields import Location, fields_of, section_of
from sidecar.config.plugins import policy_class
from sidecar.config.settings import Settings
from sidecar.datasets import printable

_PATH_SETTINGS = ("model", "state_dir")
_FLAG_NAMES = {"backends": "backend"}


def load_settings(file: Path | None, flags: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Raises ConfigError."""
    document = Document(file, environ) if file else None
    values = dict(document.values) if document else {}
    for name in _PATH_SETTINGS:
        if file and isinstance(values.get(name), str):
            values[name] = file.parent / Path(values[name]).expanduser()

    sources: dict[Location, str] = {}
    given = [
        ((name,), f"--{_FLAG_NAMES.get(name, name).replace('_', '-')}", value)
        for name, value in flags.items()
    ]
    for location, source, value in [*_variables(environ), *given]:
        sources[location] = source
        name, *inner = map(str, location)
        values[name] = (
            (section if isinstance(section := values.get(name), dict) else {}) | {inner[0]: value}
            if inner
            else value
        )

    def place(location: Location) -> str:
        source = sources.get(location[:2]) or sources.get(location[:1])
        return source or (document.place(location) if document else dotted(location))

    try:
        settings = Settings.model_validate(values, context={"directory": file.parent if file else Path()})
    except ValidationError as error:
        faults = (f"{place(location)}: {cause}" for location, cause in map(explain, error.errors()))
        raise ConfigError("\n".join(map(printable, faults))) from None
    try:
        policy_class(settings.policy)
    except ConfigError as error:
        raise ConfigError(printable(f"{place(('policy',))}: {str(error).removeprefix('policy: ')}")) from None
    return settings


def _variables(environ: Mapping[str, str]) -> Iterator[tuple[Location, str, Any]]:
    """`HEADWAY_POLICY` sets `policy`, and `HEADWAY_QUEUE_MAX_REQUESTS` sets `queue.max_requests`."""
    if urls := environ.get("HEADWAY_BACKEND"):
        yield ("backends",), "HEADWAY_BACKEND", [{"url": url} for url in urls.split(",")]
    for name, field in fields_of(Settings).items():
        section = section_of(field.annotation)
        if section and isinstance(field.default, list):
            continue
        inner = (
            {(name, key): each for key, each in fields_of(section).items()} if section else {(name,): field}
        )
        for location, setting in inner.items():
            variable = "_".join(("headway", *location)).upper()
            if text := environ.get(variable):
                as_list = isinstance(setting.default, list)
                yield location, variable, [item.strip() for item in text.split(",")] if as_list else text
