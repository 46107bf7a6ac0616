"""Reads a request to a simulated server, and runs its job for as long as the client stays."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import orjson
from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from policies.simulation.engine_model import EngineJob, EngineModel
from sidecar.tools.demo.live_engine import LiveEngine
from sidecar.tools.demo.replies.base import Json, Reply


def streamed(engine: LiveEngine[EngineModel], job: EngineJob, reply: Reply, tokens: list[str]) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        if reply.sends_headers_at_once:
            yield b""
        opening = reply.opening()
        async with aclosing(engine.run(job)) as progress:
            async for indices in progress:
                yield opening + b"".join(reply.token(tokens[index]) for index in indices)
                opening = b""
        yield reply.closing()

    return _WhileConnected(chunks(), reply.stream_type)


def whole(engine: LiveEngine[EngineModel], job: EngineJob, render: Callable[[], Json]) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        async with aclosing(engine.run(job)) as progress:
            async for _ in progress:
                pass
        yield orjson.dumps(render())

    return _WhileConnected(chunks(), "application/json")


class _WhileConnected(Response):
    """Sends its headers with the first chunk, and stops the work when the client leaves."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__()
        self._chunks = chunks
        self._media_type = media_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(self._send(send))
            await receive()  # the body has been read, so this returns when either side is done
            sending.cancel()

    async def _send(self, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            headers = [(b"content-type", self._media_type.encode())]
            if self._media_type == "application/json":
                headers.append((b"content-length", b"%d" % len(first)))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


async def read_json(request: Request) -> Json:
    try:
        body = orjson.loads(await request.body())
    except (orjson.JSONDecodeError, ClientDisconnect) as error:
        raise HTTPException(400, f"invalid JSON: {error}") from error
    if not isinstance(body, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return body
