"""Message heads, and how they are written."""

from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeAlias

Headers: TypeAlias = list[tuple[bytes, bytes]]

LAST_CHUNK = b"0\r\n\r\n"
_HOP_BY_HOP = frozenset(
    {
        *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
        *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
    }
)


class HttpError(Exception):
    """A request cannot be served. The message is for the client."""

    def __init__(self, status: int, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after_s = retry_after_s


@dataclass(slots=True)
class Head:
    headers: Headers  # as they came, in order
    fields: dict[bytes, bytes]  # by lower-case name; the last one wins

    @property
    def content_length(self) -> int | None:
        value = self.fields.get(b"content-length")
        return None if value is None else int(value)

    def end_to_end(self, without: frozenset[bytes] = frozenset()) -> Headers:
        """The headers that a proxy passes on."""
        dropped = _HOP_BY_HOP | without
        if listed := self.fields.get(b"connection"):
            # Framing is never the sender's to remove.
            dropped |= {name.strip() for name in listed.lower().split(b",")} - {b"content-length"}
        return [header for header in self.headers if header[0].lower() not in dropped]


@dataclass(slots=True)
class RequestHead(Head):
    method: bytes
    target: bytes  # path and query, still encoded
    path: str  # decoded

    def text(self, lower_case_name: bytes) -> str:
        return self.fields.get(lower_case_name, b"").decode(errors="replace").strip()


@dataclass(slots=True)
class ResponseHead(Head):
    status: int
    reason: bytes


def encode_head(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


def encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def reason_of(status: int) -> bytes:
    return HTTPStatus(status).phrase.encode()


def has_body(method: bytes, status: int) -> bool:
    return method != b"HEAD" and status not in (204, 304)
