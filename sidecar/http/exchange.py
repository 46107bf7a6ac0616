"""One request and its response, as a handler sees them."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from sidecar.http.messages import (
    LAST_CHUNK,
    Headers,
    HttpError,
    RequestHead,
    encode_chunk,
    encode_head,
    has_body,
    reason_of,
)

if TYPE_CHECKING:
    from sidecar.http.server import ClientConnection


class Exchange:
    """The handler's task is cancelled when the client leaves.

    Writes made in one turn of the event loop leave together, at `flush`.
    """

    def __init__(self, connection: "ClientConnection", head: RequestHead, *, http11: bool, keep_alive: bool):
        self.head = head
        self.peer = connection.peer
        self.keep_alive = keep_alive
        self.status: int | None = None
        self.ended = False
        self.body_complete = False
        self.unread_bytes = 0
        self.on_pressure: Callable[[bool], None] | None = (
            None  # told when the client stops or resumes reading
        )
        self._connection = connection
        self._http11 = http11
        self._owes_continue = http11 and head.fields.get(b"expect", b"").lower() == b"100-continue"
        self._unread: list[bytes] = []
        self._body_error: HttpError | None = None
        self._reader: asyncio.Future[None] | None = None
        self._unsent: list[bytes] = []
        self._chunked = False
        self._sends_body = True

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
                raise self._body_error
            if self.body_complete:
                return b""
            if self._owes_continue and self.status is None:
                self._owes_continue = False
                self._connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._reader = asyncio.get_running_loop().create_future()
            self._connection.review()
            await self._reader
        data = b"".join(self._unread)
        self._unread.clear()
        self.unread_bytes = 0
        self._connection.review()
        return data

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
            self._unsent.append(encode_chunk(data) if self._chunked else data)

    def flush(self) -> None:
        if self._unsent:
            self._connection.send(b"".join(self._unsent))
            self._unsent.clear()

    def end(self) -> None:
        if self._chunked:
            self._unsent.append(LAST_CHUNK)
        self.ended = True
        self.flush()

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        self.start(status, reason_of(status), [*headers, (b"Content-Length", b"%d" % len(body))], sized=True)
        self.write(body)
        self.end()

    # The connection calls the rest.

    def feed_body(self, data: bytes) -> None:
        self._unread.append(data)
        self.unread_bytes += len(data)
        self._wake_reader()

    def end_body(self, error: HttpError | None = None) -> None:
        self.body_complete = error is None
        self._body_error = error
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
