"""One file per API: read a request, meter a reply, frame an error."""

from sidecar.dialects.base import Dialect, Ending, Usage, Work
from sidecar.dialects.reading import Json, read_prompt
from sidecar.dialects.routes import Purpose, Route, dialect_of, route_of

__all__ = [
    "Dialect",
    "Ending",
    "Json",
    "Purpose",
    "Route",
    "Usage",
    "Work",
    "dialect_of",
    "read_prompt",
    "route_of",
]
