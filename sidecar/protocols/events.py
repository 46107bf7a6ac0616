"""Decodes and encodes the events that a splice rewrites. orjson reads more than it can write."""

import json

import orjson

from sidecar.protocols.reading import Json, as_json, json_object

_SAFE_DEPTH = 250


def decode_event(data: bytes) -> Json | None:
    """None unless it is an object that can be encoded again."""
    event = json_object(data)
    return event if len(data) < 2 * _SAFE_DEPTH or as_json(event) else None


def encode_event(event: Json) -> bytes:
    try:
        return orjson.dumps(event)
    except TypeError:  # a count that outgrew 64 bits when the earlier legs were added
        return json.dumps(event, separators=(",", ":")).encode()
