"""Whether and how a waiting stream is kept alive. The first ping commits its response to status 200."""

import math
from typing import NamedTuple

from sidecar.clients.base import Asked, Client
from sidecar.clients.recognition import Program, patience_s
from sidecar.protocols import Codec

COMMENT = b": waiting\n\n"
_SHARE_OF_PATIENCE = 0.75


class Pings(NamedTuple):
    interval_s: float
    frame: bytes
    content_type: bytes
    prolong_patience: bool  # for certain


def pings_for(client: Client | None, codec: Codec, asked: Asked, interval_s: float | None) -> Pings | None:
    """`interval_s` is the operator's. A known client is also pinged when it would otherwise give up."""
    # A browser needs the backend's own CORS headers, which a ping would leave no room for.
    if not (asked.streams and (client or interval_s)) or b"origin" in asked.head.fields:
        return None
    is_sse = codec.answers_in_sse(asked.body)
    content_type = b"text/event-stream" if is_sse else b"application/x-ndjson"
    if client and client.takes_empty_events:
        event = codec.empty_event(asked.head.path, asked.work.prompt.model)
        silence_s = patience_s(Program(client.name, client), asked.head)  # its user may have lowered that
        soonest_s = min(interval_s or math.inf, _SHARE_OF_PATIENCE * silence_s)
        if event and soonest_s < math.inf:
            return Pings(soonest_s, event, content_type, prolong_patience=True)
    return Pings(interval_s, COMMENT, content_type, prolong_patience=False) if interval_s and is_sse else None
