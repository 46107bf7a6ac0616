"""Message heads, and how they are written."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeAlias

Headers: TypeAlias = list[tuple[bytes, bytes]]

CHUNK, LAST_CHUNK = b"%x\r\n%b\r\n", b"0\r\n\r\n"
_HOP_BY_HOP = frozenset(
    {
        *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
        *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
    }
)

_with_hop_by_hop = functools.cache(_HOP_BY_HOP.union)


class HttpError(Exception):
    """A request cannot be served. The message is for the client."""

    def __init__(self, status: int, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after_s = retry_after_s

    def bare(self) -> "HttpError":
        """A copy to keep. A traceback would hold whoever keeps it in a cycle, and with it a body."""
        return HttpError(self.status, self.message, self.retry_after_s)

    def headers(self) -> Headers:
        wait_s = self.retry_after_s
        return [] if wait_s is None else [(b"Retry-After", b"%d" % max(math.ceil(wait_s), 1))]


@dataclass(slots=True)
class Head:
    headers: Headers  # as they came, in order
    fields: dict[bytes, bytes]  # by lower-case name; the last one wins

    @property
    def content_length(self) -> int | None:
        value = self.fields.get(b"content-length")
        return None if value is None else int(value.strip().lstrip(b"0") or b"0")  # `int` bounds its digits

    def end_to_end(self, without: frozenset[bytes] = frozenset()) -> Headers:
        """The headers that a proxy passes on."""
        fields, dropped = self.fields, _with_hop_by_hop(without)
        if (listed := fields.get(b"connection")) and listed != b"keep-alive":
            # Framing is never the sender's to remove.
            dropped |= {name.strip() for name in listed.lower().split(b",")} - {b"content-length"}
        if dropped.isdisjoint(fields):
            return self.headers.copy()
        return [header for header in self.headers if header[0].lower() not in dropped]


@dataclass(slots=True)
class RequestHead(Head):
    method: bytes
    target: bytes  # path and query, still encoded
    path: str  # decoded

    @property
    def is_preflight(self) -> bool:
        """A browser's question about CORS, which carries no key and no body."""
        return (
            self.method == b"OPTIONS"
            and b"access-control-request-method" in self.fields
            and not (self.content_length or b"transfer-encoding" in self.fields)
        )

    def share_headers(self) -> None:
        """Most are the same in every request, and copies of them are a tenth of what a waiting one holds."""
        shared = list(map(_shared, self.headers))
        self.headers = [header for _, header in shared]
        fields = {name: header[1] for name, header in shared}
        withheld = {name: value for name, value in self.fields.items() if name not in fields}
        self.fields = fields | withheld  # a key is not passed on, but still says whose connection this is

    def text(self, lower_case_name: bytes) -> str:
        value = self.fields.get(lower_case_name)
        return value.decode("utf-8", "replace").strip() if value else ""


@dataclass(slots=True)
class ResponseHead(Head):
    status: int
    reason: bytes


@functools.lru_cache(maxsize=128)
def _shared(header: tuple[bytes, bytes]) -> tuple[bytes, tuple[bytes, bytes]]:
    return header[0].lower(), header


def encode_head(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


def encode_chunk(data: bytes) -> bytes:
    return CHUNK % (len(data), data)


def reason_of(status: int) -> bytes:
    return HTTPStatus(status).phrase.encode()


def has_body(method: bytes, status: int) -> bool:
    return method != b"HEAD" and status not in (204, 304)
