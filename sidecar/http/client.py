"""Sends requests to one server, over as many kept-alive connections as it takes."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from sidecar.http.messages import LAST_CHUNK, Headers, encode_chunk, encode_head
from sidecar.http.open_files import shows_none_left, too_many_connections
from sidecar.http.origin import Origin
from sidecar.http.upstream import (
    Receiver,
    ServerQueue,
    StaleConnection,
    Unreachable,
    UpstreamConnection,
    UpstreamLimits,
)
from sidecar.http.write_coalescer import WriteCoalescer

_MAX_COPIED_BYTES = 2**16


class ConnectedReceiver(Receiver, Protocol):
    def on_connection(self, connection: UpstreamConnection | None) -> None:
        """Names the connection that carries the response, for flow control; None once it no longer does."""


class Client:
    def __init__(
        self, origin: Origin, tls: ssl.SSLContext | None, limits: UpstreamLimits, address: str | None = None
    ) -> None:
        """With an `address`, the origin's host is only the name in `Host` and in TLS."""
        self._address = address or origin.host
        self.limits = limits
        self._origin = origin
        self._tls = tls
        self._host_header = (b"Host", origin.authority.encode())
        self._prefix = origin.prefix.encode()
        self._idle: dict[UpstreamConnection, None] = {}
        self._server_queue = ServerQueue()
        self._coalescer = WriteCoalescer()

    async def request(
        self,
        method: bytes,
        target: bytes,
        headers: Headers,
        body: bytes | AsyncIterator[bytes],
        receiver: ConnectedReceiver,
        *,
        may_run_twice: bool = False,
    ) -> None:
        """Returns when the response has ended. Cancelling it closes the connection. Raises UpstreamError.

        `headers` frame the body; a streamed one is chunked if they say so. Raises HttpError if we have no
        socket for it, which is no fault of the server's.

        A server may close a kept-alive connection just as we send, and that cannot be told from one that
        began the work and died. So only a request that can be sent again takes that risk.
        """
        first_line = b"%b %b%b HTTP/1.1" % (method, self._prefix, target)
        head = encode_head(first_line, [self._host_header, *headers])
        if not isinstance(body, bytes):
            pieces = _chunked(body) if (b"Transfer-Encoding", b"chunked") in headers else body
            return await self._exchange(await self._connect(once=True), method, (head,), pieces, receiver)
        parts = (head, body) if len(body) > _MAX_COPIED_BYTES else (head + body,)
        if may_run_twice and (connection := self._take_idle()):
            try:
                return await self._exchange(connection, method, parts, None, receiver)
            except StaleConnection:
                pass
        return await self._exchange(
            await self._connect(once=not may_run_twice), method, parts, None, receiver
        )

    def close(self) -> None:
        while connection := self._take_idle():
            connection.abort()

    async def _exchange(
        self,
        connection: UpstreamConnection,
        method: bytes,
        parts: tuple[bytes, ...],
        rest: AsyncIterator[bytes] | None,
        receiver: ConnectedReceiver,
    ) -> None:
        response = connection.begin(method, receiver, self.limits)
        try:
            receiver.on_connection(connection)
            for part in parts:
                self._coalescer.send(connection.send, part)
            await (response if rest is None else _upload(connection, rest, response))
        finally:
            del response  # its error holds this frame, and that cycle would keep the body
            receiver.on_connection(None)
            if connection.reusable and not connection.is_for_one_request:
                self._idle[connection] = None
                connection.rest(self.limits.idle_s)
            else:
                connection.abort()

    def _take_idle(self) -> UpstreamConnection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            if connection.reusable:
                return connection
        return None

    async def _connect(self, *, once: bool) -> UpstreamConnection:
        try:
            async with asyncio.timeout(self.limits.connect_timeout_s):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: UpstreamConnection(
                        self._origin.url.encode(),
                        self._server_queue,
                        lambda closed: self._idle.pop(closed, None),
                    ),
                    self._address,
                    self._origin.port,
                    ssl=self._tls,
                    server_hostname=self._origin.host if self._tls else None,
                )
        except TimeoutError:
            raise Unreachable(f"accepted no connection within {self.limits.connect_timeout_s:g} s") from None
        except OSError as error:
            if is_for_lack_of_files(error):
                raise too_many_connections() from None
            raise Unreachable(f"is unreachable ({describe_failure(error)})") from None
        if once:
            connection.use_once()
        return connection


async def _upload(
    connection: UpstreamConnection, pieces: AsyncIterator[bytes], response: asyncio.Future[None]
) -> None:
    """Sends the body while waiting for the response, which may come before the body ends."""

    async def send(response: asyncio.Future[None]) -> None:
        try:
            async for piece in pieces:
                connection.send(piece)
                await connection.writable()
        except Exception as error:
            if not response.done():
                response.set_exception(error)
            del response

    sender = asyncio.create_task(send(response))
    try:
        await response
    finally:
        sender.cancel()
        del response, sender  # as in `_exchange`


async def _chunked(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for piece in pieces:
        yield encode_chunk(piece)
    yield LAST_CHUNK


def describe_failure(error: BaseException) -> str:
    """Why a connection failed, without its address, since clients read this."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLError):
            return f"TLS failed: {(cause.reason or 'handshake error').replace('_', ' ').lower()}"
        if isinstance(cause, socket.gaierror):
            return "its name does not resolve"
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno).lower()
    return "the connection failed"


def is_for_lack_of_files(error: BaseException) -> bool:
    return any(map(shows_none_left, _causes(error)))


def _causes(cause: BaseException | None) -> Iterator[BaseException]:
    while cause:
        yield cause
        cause = (
            cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
        )
