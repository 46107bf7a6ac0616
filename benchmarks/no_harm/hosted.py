"""A hosted API's stand-in: it has no limit and no metrics, and no answer slows another."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from policies.simulation.engine_model import EngineJob
from sidecar.protocols import read_prompt
from sidecar.tools.demo import answers
from sidecar.tools.demo.exchange import read_json
from sidecar.tools.demo.replies.vllm import VllmChat


@dataclass(frozen=True, slots=True)
class HostedSpec:
    first_token_s: float
    tokens_per_s: float
    jitter: float = 0.0  # the first token's time is off by up to this share, the same for the same prompt
    broken: Mapping[str, int] = field(default_factory=dict)  # the status that a gateway gives a path


def create_app(spec: HostedSpec, model: str, tick_s: float) -> FastAPI:
    async def chat(request: Request) -> Response:
        arrived_s = time.monotonic()
        body = await read_json(request)
        answer = answers.answer(read_prompt(body), body.get("output_tokens"))
        reply = VllmChat(body, answer, EngineJob(answer.prompt_tokens, len(answer.tokens), model))
        jitter = random.Random(answer.conversation).uniform(-spec.jitter, spec.jitter)
        first_s = arrived_s + spec.first_token_s * (1 + jitter)
        last = len(answer.tokens) - 1

        async def until_token(index: int) -> None:
            await asyncio.sleep(first_s + min(index, last) / spec.tokens_per_s - time.monotonic())

        async def frames() -> AsyncIterator[bytes]:
            await until_token(0)
            yield reply.opening() + reply.token(answer.tokens[0])
            step = max(1, round(tick_s * spec.tokens_per_s))
            for index in range(1, last + 1, step):
                await until_token(index + step - 1)
                yield b"".join(map(reply.token, answer.tokens[index : index + step]))
            yield reply.closing()

        if body.get("stream"):
            return StreamingResponse(frames(), media_type=reply.stream_type)
        await until_token(last)
        return JSONResponse(reply.whole())

    async def broken(request: Request) -> Response:
        return Response(status_code=spec.broken[request.url.path])

    app = FastAPI(openapi_url=None)
    for path in spec.broken:
        app.add_route(path, broken)
    app.add_route("/v1/chat/completions", chat, ["POST"])
    listing = {"object": "list", "data": [{"id": model, "object": "model", "owned_by": "system"}]}
    app.add_route("/v1/models", lambda _: JSONResponse(listing))
    return app
