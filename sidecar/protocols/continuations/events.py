"""A stream's frames as JSON events, and back."""

import json
import re
from abc import ABC, abstractmethod

import orjson

from sidecar.protocols.reading import Json, as_json, json_object, text_of

_SAFE_DEPTH = 250  # orjson reads deeper nesting than it writes


class EventFormat(ABC):
    @abstractmethod
    def split(self, frames: bytes) -> list[bytes]: ...

    @abstractmethod
    def decode(self, frame: bytes) -> Json | None:
        """None unless it holds an object that can be encoded again."""

    @abstractmethod
    def encode(self, event: Json) -> bytes: ...


class Lines(EventFormat):
    def split(self, frames: bytes) -> list[bytes]:
        return frames.splitlines(keepends=True)

    def decode(self, frame: bytes) -> Json | None:
        return _decoded(frame)

    def encode(self, event: Json) -> bytes:
        return encoded(event) + b"\n"


class Sse(EventFormat):
    _FRAME = re.compile(rb".*?\n\r?\n|.+", re.DOTALL)

    def split(self, frames: bytes) -> list[bytes]:
        return [frame for frame in self._FRAME.findall(frames) if not frame.startswith(b":")]

    def decode(self, frame: bytes) -> Json | None:
        return _decoded(frame.partition(b"data:")[2])

    def encode(self, event: Json) -> bytes:
        return b"data: " + encoded(event) + b"\n\n"


class NamedSse(Sse):
    """Each frame is named after its event's type."""

    _NAME = re.compile(r"[\w.]+")

    def encode(self, event: Json) -> bytes:
        name = kind if self._NAME.fullmatch(kind := text_of(event, "type")) else "error"
        return f"event: {name}\n".encode() + super().encode(event)


def reports_an_error(event: Json) -> bool:
    """In Anthropic's API llama-server sends its error bare."""
    is_bare = "code" in event and "message" in event
    return is_bare or event.get("error") is not None or event.get("type") == "error"


def encoded(event: Json) -> bytes:
    try:
        return orjson.dumps(event)
    except TypeError:  # a count that outgrew 64 bits when the earlier attempts' were added
        return json.dumps(event, separators=(",", ":")).encode()


def _decoded(data: bytes) -> Json | None:
    event = json_object(data)
    return event if len(data) < 2 * _SAFE_DEPTH or as_json(event) else None
