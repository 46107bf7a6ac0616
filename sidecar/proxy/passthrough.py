"""Forwards a request that does not queue. Its body is streamed, and may be of any size."""

from collections.abc import AsyncIterator

from sidecar.fleet.backend import Backend
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, RequestHead, ResponseHead
from sidecar.http.upstream import UpstreamConnection

_NOT_FORWARDED = frozenset({b"host", b"expect", b"content-length"})
_NOT_FORWARDED_WITH_OUR_KEY = _NOT_FORWARDED | {b"authorization", b"x-api-key"}


class Pipe:
    """Carries a backend's response to the client, no faster than the client reads."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.connection: UpstreamConnection | None = None
        self.forwarded_head: ResponseHead | None = None
        self.on_lull = exchange.flush

    def on_connection(self, connection: UpstreamConnection | None) -> None:
        self.connection = connection
        self.exchange.on_pressure = connection.pause if connection else None
        if connection and self.exchange.congested:
            connection.pause(True)

    def on_head(self, head: ResponseHead) -> None:
        self.forwarded_head = head
        self.exchange.start(
            head.status, head.reason, head.end_to_end(), sized=b"content-length" in head.fields
        )

    def on_body(self, data: bytes) -> None:
        self.exchange.write(data)


def upstream_headers(head: RequestHead, body_bytes: int | None, backend: Backend) -> Headers:
    """`body_bytes` is None if the size is not known yet."""
    headers = head.end_to_end(_NOT_FORWARDED_WITH_OUR_KEY if backend.authorization else _NOT_FORWARDED)
    if backend.authorization and not head.is_preflight:  # anyone may send one
        headers.append((b"Authorization", backend.authorization))
    if body_bytes is None:
        headers.append((b"Transfer-Encoding", b"chunked"))
    elif body_bytes or head.method == b"POST" or b"content-length" in head.fields:
        headers.append((b"Content-Length", b"%d" % body_bytes))
    return headers


async def pass_through(
    exchange: Exchange, backend: Backend, body: bytes | None = None, *, may_run_twice: bool = False
) -> ResponseHead | None:
    """`body` is given if it has been read already. Raises UpstreamError."""
    head = exchange.head
    if body is None and exchange.body_complete:
        body = await exchange.read()
    headers = upstream_headers(head, head.content_length if body is None else len(body), backend)
    content = _pieces(exchange) if body is None else body
    pipe = Pipe(exchange)
    await backend.request(head.method, head.target, headers, content, pipe, may_run_twice=may_run_twice)
    exchange.end()
    return pipe.forwarded_head


async def _pieces(exchange: Exchange) -> AsyncIterator[bytes]:
    while piece := await exchange.read():
        yield piece
