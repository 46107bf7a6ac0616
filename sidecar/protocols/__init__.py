"""One file per API: read a request, meter a reply, frame an error."""

from sidecar.protocols.base import Codec, Ending, Usage, Work
from sidecar.protocols.reading import Json, read_prompt
from sidecar.protocols.routes import Purpose, Route, codec_of, route_of

__all__ = [
    "Codec",
    "Ending",
    "Json",
    "Purpose",
    "Route",
    "Usage",
    "Work",
    "codec_of",
    "read_prompt",
    "route_of",
]
