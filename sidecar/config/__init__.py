"""Settings, and where they come from."""

from sidecar.config.errors import ConfigError
from sidecar.config.loading import load_settings
from sidecar.config.settings import BackendSettings, Settings

__all__ = ["BackendSettings", "ConfigError", "Settings", "load_settings"]
