"""Finds the classes that settings name."""

import importlib
import sys
from pathlib import Path

from policies.ordering import POLICIES, Policy
from sidecar.config.errors import ConfigError


def import_class(setting: str, name: str) -> type:
    module, colon, attribute = name.partition(":")
    if not (module and colon and attribute):
        raise ConfigError(f"{setting}: {name!r} is not module:Class")
    # An installed command does not look in the working directory by itself.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise ConfigError(f"{setting}: cannot load {name!r}: {error}") from None
    if not isinstance(found, type):
        raise ConfigError(f"{setting}: {name!r} is not a class")
    return found


def policy_class(name: str) -> type[Policy]:
    if name in POLICIES:
        return POLICIES[name]
    if ":" not in name:
        raise ConfigError(f"policy: {name!r} is not one of {', '.join(POLICIES)}, or module:Class")
    found = import_class("policy", name)
    if not issubclass(found, Policy) or found.__abstractmethods__:
        raise ConfigError(f"policy: {name!r} must subclass policies.Policy and define key()")
    return found
