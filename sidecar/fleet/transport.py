"""Bounds the answers to our own questions. httpx alone reads any amount, and times only each silence."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

import httpx

MAX_ANSWER_BYTES = 32 * 2**20
Result = TypeVar("Result")


class AnswerTooLarge(httpx.TransportError):
    """The message continues "the backend ..."."""


class BoundedTransport(httpx.AsyncHTTPTransport):
    """A request's read timeout covers the whole of its answer."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        timeout_s = request.extensions["timeout"]["read"]
        deadline_s = None if timeout_s is None else asyncio.get_running_loop().time() + timeout_s
        response = await _by(deadline_s, super().handle_async_request(request))
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _BoundedStream(response.stream, deadline_s)
        response.headers.pop("content-encoding", None)  # we ask for none, and httpx would expand any amount
        return response


class _BoundedStream(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, deadline_s: float | None) -> None:
        self._stream, self._deadline_s = stream, deadline_s

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pieces, size_bytes = aiter(self._stream), 0
        while (piece := await _by(self._deadline_s, anext(pieces, None))) is not None:
            size_bytes += len(piece)
            if size_bytes > MAX_ANSWER_BYTES:
                raise AnswerTooLarge(f"answered a probe with more than {MAX_ANSWER_BYTES} bytes")
            yield piece

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _by(deadline_s: float | None, work: Awaitable[Result]) -> Result:
    try:
        async with asyncio.timeout_at(deadline_s):
            return await work
    except TimeoutError:
        raise httpx.ReadTimeout("the answer did not end in time") from None
