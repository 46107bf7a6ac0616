"""The side that faces a server: one connection, carrying one request at a time."""

import asyncio
import contextlib
import math
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, cast

import httptools

from sidecar.http.messages import Headers, ResponseHead, has_body
from sidecar.http.watchdog import Watchdog

_MAX_FRAMING_BYTES = 2**18  # in a row: heads, chunk extensions or trailers
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER
_NOT_HTTP = "sent something that is not HTTP"


class UpstreamError(Exception):
    """The message continues "the backend ...", and holds no address."""

    status = 502


class Unreachable(UpstreamError):
    """The request was never sent."""


class StaleConnection(UpstreamError):
    """A kept-alive connection closed without a byte in reply: the server may have given up on it."""


class UpstreamTimeout(UpstreamError):
    status = 504


class Endless(UpstreamError):
    """Unlike a timeout, no sign that the server has hung."""

    status = 504


class Receiver(Protocol):
    """`on_body` may raise UpstreamError to end the response."""

    def on_head(self, head: ResponseHead) -> None: ...
    def on_body(self, data: bytes) -> None: ...
    def on_lull(self) -> None:
        """All that has arrived so far has been delivered, and more is to come."""


@dataclass(frozen=True, slots=True)
class UpstreamLimits:
    connect_timeout_s: float
    response_timeout_s: float
    stall_timeout_s: float
    answer_timeout_s: float = math.inf
    # A server that closes any later had begun the work, and the request may be what crashed it.
    stale_within_s: float = 1.0
    idle_s: float = 2.0  # llama.cpp and vLLM close an idle connection after 5 s


@dataclass(slots=True)
class ServerQueue:
    """A server that still begins answers after long waits has a long queue, and has not hung."""

    moved_s: float = -math.inf


class UpstreamConnection(asyncio.Protocol):
    def __init__(
        self,
        base_url: bytes,
        server_queue: ServerQueue,
        on_idle_close: Callable[["UpstreamConnection"], None],
    ) -> None:
        self.reusable = self.is_for_one_request = False
        self._base_url, self._server_queue = base_url, server_queue
        self._on_idle_close = on_idle_close
        self._loop = asyncio.get_running_loop()
        self._watchdog = Watchdog(self._loop, self._timed_out)
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._writable: asyncio.Future[None] | None = None
        self._done: asyncio.Future[None] | None = None
        self._requests = 0
        self._paused = False

    def use_once(self) -> None:
        """It will end with a reset. Hundreds a second that ended in TIME_WAIT would use up our ports."""
        self.is_for_one_request = True
        if not self._transport.is_closing():
            with contextlib.suppress(OSError):
                own = self._transport.get_extra_info("socket")
                own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def begin(self, method: bytes, receiver: Receiver, limits: UpstreamLimits) -> asyncio.Future[None]:
        """The future ends with the response, or with an UpstreamError."""
        self.reusable = False
        self._requests += 1
        self._method = method
        self._receiver = receiver
        self._limits = limits
        self._head: ResponseHead | None = None
        self._framing_bytes, self._has_begun = 0, False
        self._began_s = self._loop.time()
        self._watchdog.clear()  # of its rest, which could end before the request is written
        self._watchdog.latest_s = self._began_s + limits.answer_timeout_s
        self._done = self._loop.create_future()
        return self._done

    def send(self, data: bytes) -> None:
        if self._receiver and not self._transport.is_closing():
            self._transport.write(data)
            if self._head is None:
                self._watchdog.set(self._limits.response_timeout_s)

    async def writable(self) -> None:
        if self._writable:
            await self._writable

    def pause(self, paused: bool) -> None:
        """Holds the response back. A server that we do not read from cannot be blamed for silence."""
        if paused == self._paused or not self._receiver or self._transport.is_closing():
            return
        self._paused = paused
        if paused:
            self._transport.pause_reading()
            self._watchdog.clear()
        else:
            self._transport.resume_reading()
            self._watchdog.set(
                self._limits.stall_timeout_s if self._head else self._limits.response_timeout_s
            )

    def interrupt(self, reason: Exception) -> bool:
        """Ends the response here, with `reason` for whoever awaits it. False if it has ended already."""
        if in_progress := self._receiver is not None:
            self._fail(reason)
        return in_progress

    def rest(self, timeout_s: float) -> None:
        self._watchdog.set(timeout_s)

    def abort(self) -> None:
        """Closing is the only way to tell a server to stop working."""
        self.reusable = False
        self._receiver = self._done = None  # an error's traceback leads back here
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._receiver is None:
            self.abort()
            return
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._fail(cast(Exception, error.__context__))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(UpstreamError(_NOT_HTTP))
        if self._receiver is None:
            return
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            self._fail(UpstreamError(f"sent {'trailers' if self._head else 'response headers'} without end"))
        elif self._head is not None:
            if not self._paused:
                self._watchdog.set(self._limits.stall_timeout_s)
            self._receiver.on_lull()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.close()
        self.resume_writing()
        self.reusable = False
        del self._parser  # it holds our methods, and that cycle would outlast the connection
        if self._receiver is None:
            self._on_idle_close(self)
        elif self._head is None:
            self._fail(self._unanswered())
        elif exc is None and not self._head.fields.keys() & {b"content-length", b"transfer-encoding"}:
            self._finish()  # closing is how such a body ends
        else:
            self._fail(UpstreamError("closed the connection in the middle of its answer"))

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None

    def on_message_begin(self) -> None:
        if self._receiver is None:  # a response that nobody asked for must never reach the next client
            self.reusable = False
        self._reason = b""
        self._headers: Headers = []

    def on_status(self, piece: bytes) -> None:
        self._reason += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._head is None:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 100:
            raise UpstreamError(_NOT_HTTP)
        if status < 200 or self._receiver is None:
            return
        fields = {name.lower(): value for name, value in self._headers}
        if b"location" in fields:
            self._headers = [(name, self._without_address(name, value)) for name, value in self._headers]
        self._head = ResponseHead(self._headers, fields, status, self._reason)
        self._receiver.on_head(self._head)
        if not has_body(self._method, status):
            self._finish()  # the parser would wait for the body that a HEAD's headers describe

    def on_body(self, data: bytes) -> None:
        if self._receiver:
            if self._head is None:  # an interim response that claims a body
                raise UpstreamError(_NOT_HTTP)
            self._framing_bytes = 0
            if not self._has_begun:
                self._has_begun, now_s = True, self._loop.time()
                if now_s - self._began_s > self._limits.stall_timeout_s / 2:
                    self._server_queue.moved_s = now_s
            self._receiver.on_body(data)

    def on_message_complete(self) -> None:
        if self._receiver and self._head:
            if self._paused:
                self.pause(False)
            self.reusable = self._parser.should_keep_alive() and not self._transport.get_write_buffer_size()
            self._finish()

    def _without_address(self, name: bytes, value: bytes) -> bytes:
        """A server builds a redirect from the `Host` that we sent, which would lead the client around us."""
        if name.lower() == b"location" and value.startswith(self._base_url + b"/"):
            return b"/" + value.removeprefix(self._base_url).lstrip(b"/\\")  # `//` would name a host
        return value

    def _unanswered(self) -> UpstreamError:
        at_once = not self._framing_bytes and self._loop.time() - self._began_s < self._limits.stale_within_s
        kind = StaleConnection if at_once and self._requests > 1 else UpstreamError
        return kind("closed the connection without answering")

    def _finish(self, error: Exception | None = None) -> None:
        if self._receiver is None:
            return
        self._receiver = None
        self._watchdog.clear()
        self._watchdog.latest_s = math.inf
        if self._writable:
            self.resume_writing()
        if self._done is None or self._done.done():
            return
        if error:
            self._done.set_exception(error)
        else:
            self._done.set_result(None)

    def _fail(self, error: Exception) -> None:
        self._finish(error)
        self.abort()

    def _queue_patience_s(self) -> float:
        timeout_s = self._limits.stall_timeout_s if self._head else self._limits.response_timeout_s
        return self._server_queue.moved_s + timeout_s - self._loop.time()

    def _timed_out(self) -> None:
        if self._receiver is None:
            self.abort()
        elif self._watchdog.overran:
            self._fail(Endless(f"did not end its answer within {self._limits.answer_timeout_s:g} s"))
        elif not self._has_begun and (left_s := self._queue_patience_s()) > 0:
            self._watchdog.latest_s = self._began_s + self._limits.answer_timeout_s
            self._watchdog.set(left_s)
        elif self._head is None:
            self._fail(UpstreamTimeout(f"did not answer within {self._limits.response_timeout_s:g} s"))
        else:
            self._fail(UpstreamTimeout(f"sent nothing for {self._limits.stall_timeout_s:g} s"))
