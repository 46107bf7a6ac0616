"""One request and its response, as a handler sees them."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from sidecar.http.messages import (
    CHUNK,
    LAST_CHUNK,
    Headers,
    HttpError,
    RequestHead,
    encode_head,
    has_body,
    reason_of,
)

_STRIDE_BYTES = 2**16  # the read timeout starts afresh after this much, so that a drip does not last for ever


class Connection(Protocol):
    peer: str
    congested: bool

    def send(self, data: bytes) -> None: ...
    def send_last(self, data: bytes) -> None: ...
    def expect_body(self, waited_s: float, /) -> None: ...
    def consumed(self, byte_count: int, /) -> None: ...
    def slim_down(self) -> None: ...


class Exchange:
    """The handler's task is cancelled when the client leaves.

    Writes made in one turn of the event loop leave together, at `flush`.
    """

    __slots__ = (
        *("_body_error", "_chunked", "_connection", "_continued", "_http11", "_reader", "_sends_body"),
        *(
            "_stride_bytes",
            "_stride_s",
            "_unread",
            "_unsent",
            "body_complete",
            "ended",
            "head",
            "keep_alive",
            "on_pressure",
            "on_shed",
            "peer",
            "status",
        ),
    )

    def __init__(self, connection: Connection, head: RequestHead, http11: bool, keep_alive: bool):
        self.head = head
        self.peer = connection.peer
        self.keep_alive = keep_alive
        self.status: int | None = None
        self.ended = self.body_complete = False
        # Told when the client stops or resumes reading.
        self.on_pressure: Callable[[bool], None] | None = None
        self.on_shed: Callable[[HttpError], bool] | None = None  # does the work of `shed`
        self._connection = connection
        self._http11 = http11
        self._continued = self._chunked = False
        self._unread: list[bytes] = []
        self._body_error: HttpError | None = None
        self._reader: asyncio.Future[None] | None = None
        self._unsent: list[bytes] = []
        self._sends_body = True
        self._stride_bytes, self._stride_s = 0, 0.0  # read, and spent waiting for it

    @property
    def congested(self) -> bool:
        return self._connection.congested

    @property
    def awaits_body(self) -> bool:
        return self._reader is not None and not self._reader.done()

    async def read(self) -> bytes:
        """The next piece of the body; empty at its end. Raises HttpError for a broken or stalled one."""
        while not self._unread:
            if self._body_error:
                raise self._body_error.bare()
            if self.body_complete:
                return b""
            self._ask_for_body()
            loop = asyncio.get_running_loop()
            self._reader, began_s = loop.create_future(), loop.time()
            self._connection.expect_body(self._stride_s)
            await self._reader
            self._stride_s += loop.time() - began_s
        data = self.take()
        self._stride_bytes += len(data)
        if self._stride_bytes >= _STRIDE_BYTES:
            self._stride_bytes, self._stride_s = 0, 0.0
        return data

    def take(self) -> bytes:
        """As much of the body as has arrived, and has not been read."""
        data = b"".join(self._unread)
        self._unread.clear()
        self._connection.consumed(len(data))
        return data

    def shed(self, error: HttpError) -> bool:
        """Ends it with this error, since another needs its room. False unless it is still waiting."""
        if self.on_shed:
            return self.on_shed(error)
        if uploading := self.awaits_body and self.status is None:
            self.end_body(error)
        return uploading

    def expect_a_wait(self) -> None:
        """Thousands may wait, so each connection gives up what it can make again."""
        self._connection.slim_down()
        self.head.share_headers()

    def start(self, status: int, reason: bytes, headers: Headers, *, sized: bool) -> None:
        """`sized` says that the headers hold a Content-Length. Adds the connection's own to `headers`."""
        self.status = status
        self._sends_body = has_body(self.head.method, status)
        if self._sends_body and not sized:
            self._chunked = self._http11
            if self._chunked:
                headers.append((b"Transfer-Encoding", b"chunked"))
            else:
                self.keep_alive = False
        if not self.body_complete:
            self.keep_alive = False
        if not self.keep_alive:
            headers.append((b"Connection", b"close"))
        elif not self._http11:
            headers.append((b"Connection", b"keep-alive"))
        self._unsent.append(encode_head(b"HTTP/1.1 %d %b" % (status, reason), headers))

    def write(self, data: bytes) -> None:
        if data and self._sends_body:
            self._unsent.append(CHUNK % (len(data), data) if self._chunked else data)

    def flush(self) -> None:
        if self._unsent:
            self._connection.send(b"".join(self._unsent))
            self._unsent.clear()

    def end(self) -> None:
        if self._chunked:
            self._unsent.append(LAST_CHUNK)
        self.ended = True
        if self._unsent:
            self._connection.send_last(b"".join(self._unsent))
            self._unsent.clear()

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        self.start(status, reason_of(status), [*headers, (b"Content-Length", b"%d" % len(body))], sized=True)
        self.write(body)
        self.end()

    def _ask_for_body(self) -> None:
        expects = self._http11 and self.head.fields.get(b"expect", b"").lower() == b"100-continue"
        if expects and not self._continued and self.status is None:
            self._continued = True
            self._connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    # The connection calls the rest.

    def feed_body(self, data: bytes) -> None:
        self._unread.append(data)
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def end_body(self, error: HttpError | None = None) -> None:
        self.body_complete = error is None
        self._body_error = error
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
