"""Frames of server-sent events."""

from typing import Any

import orjson

from sidecar.tools.demo.replies.base import Json


def sse_data(frame: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(frame)


def sse_event(name: str, **fields: Any) -> bytes:
    return b"event: %b\n" % name.encode() + sse_data({"type": name, **fields})
