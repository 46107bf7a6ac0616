"""Tells a client, in its own dialect, why it gets no answer."""

import math

import orjson

from sidecar.dialects import dialect_of
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError


def send_error(exchange: Exchange, error: HttpError, headers: Headers | None = None) -> None:
    headers = [(b"Content-Type", b"application/json"), *(headers or ())]
    if error.retry_after_s is not None:
        headers.append((b"Retry-After", b"%d" % max(math.ceil(error.retry_after_s), 1)))
    body = dialect_of(exchange.head.path).error(error.status, signed(error.message))
    exchange.respond(error.status, headers, orjson.dumps(body))


def signed(message: str) -> str:
    """So that nobody searches the backend's source for our words."""
    return f"headway: {message}"
