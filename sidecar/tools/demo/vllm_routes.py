"""The routes of a simulated vLLM, with priority scheduling, run-time LoRA loading and KV transfer on."""

import contextlib
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from policies.simulation.batching_engine import BatchingEngine
from policies.simulation.engine_model import EngineJob
from predictor import Prompt
from sidecar.tools.demo import answers, vllm_transfer
from sidecar.tools.demo.exchange import read_json, streamed, whole
from sidecar.tools.demo.live_engine import LiveEngine
from sidecar.tools.demo.replies.base import Json, Reply
from sidecar.tools.demo.replies.vllm import VllmChat, VllmCompletion
from sidecar.tools.demo.vllm_metrics import VllmMetrics
from sidecar.tools.demo.vllm_prompts import block_hashes, read_chat, read_text

_VLLM_VERSION = "0.36.0"
_CONTEXT_TOKENS = 131_072
_DEFAULT_COMPLETION_TOKENS = 16
_PRIORITIES = range(-(2**31), 2**31)


def create_app(engine: LiveEngine[BatchingEngine], models: Sequence[str]) -> FastAPI:
    routes = _Routes(engine, models)
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _error})
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/completions", routes.complete, ["POST"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/v1/load_lora_adapter", routes.load_adapter, ["POST"])
    app.add_route("/v1/unload_lora_adapter", routes.unload_adapter, ["POST"])
    app.add_route("/v1/models", routes.models)
    app.add_route("/metrics", routes.metrics)
    app.add_route("/version", lambda _: JSONResponse({"version": _VLLM_VERSION}))
    app.add_route("/health", lambda _: Response())
    return app


class _Routes:
    def __init__(self, engine: LiveEngine[BatchingEngine], models: Sequence[str]) -> None:
        self._engine = engine
        self._models = models
        self._context_tokens = min(_CONTEXT_TOKENS, engine.model.spec.longest_sequence_tokens)
        self._adapter_paths: dict[str, str] = {}
        self._vocabulary: dict[int, str] = {}  # the tokens that /tokenize has seen
        self._created = int(time.time())
        self._registry = CollectorRegistry()
        self._registry.register(VllmMetrics(engine, models[0]))

    async def chat(self, request: Request) -> Response:
        body = await read_json(request)
        return self._generate(VllmChat, request, body, *read_chat(body))

    async def complete(self, request: Request) -> Response:
        body = {"max_tokens": _DEFAULT_COMPLETION_TOKENS} | await read_json(request)
        return self._generate(VllmCompletion, request, body, *read_text(body))

    async def tokenize(self, request: Request) -> Response:
        body = await read_json(request)
        self._adapter_of(body)
        _, tokens = read_chat(body) if "messages" in body else read_text(body)
        ids = [zlib.crc32(token.encode()) for token in tokens]
        self._vocabulary.update(zip(ids, tokens, strict=True))
        return JSONResponse(
            {
                "count": len(ids),
                "max_model_len": self._context_tokens,
                "tokens": ids,
                "token_strs": tokens if body.get("return_token_strs") else None,
            }
        )

    async def detokenize(self, request: Request) -> Response:
        body = await read_json(request)
        self._adapter_of(body)
        try:
            return JSONResponse({"prompt": "".join(self._vocabulary[token] for token in body["tokens"])})
        except (KeyError, TypeError) as error:
            raise HTTPException(400, "tokens must be a list of ids that /tokenize gave") from error

    async def load_adapter(self, request: Request) -> Response:
        body = await read_json(request)
        name, path = _required(body, "lora_name"), _required(body, "lora_path")
        if name in self._adapter_paths and not body.get("load_inplace"):
            raise HTTPException(400, f"The lora adapter '{name}' has already been loaded.")
        self._adapter_paths[name] = path
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_adapter(self, request: Request) -> Response:
        name = _required(await read_json(request), "lora_name")
        if self._adapter_paths.pop(name, None) is None:
            raise HTTPException(404, f"The lora adapter '{name}' cannot be found.")
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def models(self, _: Request) -> Response:
        entry, base = {"object": "model", "created": self._created, "owned_by": "vllm"}, self._models[0]
        names = [
            {"id": name, **entry, "root": base, "parent": None, "max_model_len": self._context_tokens}
            for name in self._models
        ]
        adapters = [
            {"id": name, **entry, "root": path, "parent": base, "max_model_len": None}
            for name, path in self._adapter_paths.items()
        ]
        return JSONResponse({"object": "list", "data": names + adapters})

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def _generate(
        self, reply_type: type[Reply], request: Request, body: Json, prompt: Prompt, tokens: list[str]
    ) -> Response:
        adapter = self._adapter_of(body)
        if body.get("stream_options") and not body.get("stream"):
            raise HTTPException(400, "stream_options needs stream to be true")
        room = self._context_tokens - len(tokens)
        if (least := prompt.token_limit or 1) > room:
            raise HTTPException(
                400,
                f"This model's maximum context length is {self._context_tokens} tokens. "
                f"The prompt has {len(tokens)} and the answer needs {least}.",
            )
        limited = replace(prompt, token_limit=prompt.token_limit or room)
        answer = answers.answer(limited, body.get("output_tokens"))
        block_tokens = self._engine.model.spec.block_tokens
        job = EngineJob(
            len(tokens),
            len(answer.tokens),
            self._models[0],
            blocks=block_hashes(tokens, block_tokens),
            block_tokens=block_tokens,
            adapter=adapter,
            priority=_priority(request, body),
            received_tokens=vllm_transfer.received_tokens(body, len(tokens)),
        )
        reply = reply_type(body, answer, job)
        if body.get("stream"):
            return streamed(self._engine, job, reply, answer.tokens)
        offer = vllm_transfer.offer(body, len(tokens), block_tokens)
        return whole(self._engine, job, lambda: reply.whole() | offer)

    def _adapter_of(self, body: Json) -> str | None:
        """None for the base model. Refuses a name that is neither."""
        name = body.get("model")
        if not name or name in self._models:
            return None
        if not isinstance(name, str) or name not in self._adapter_paths:
            raise HTTPException(404, f"The model `{name}` does not exist.")
        return name


def _priority(request: Request, body: Json) -> int:
    priority = _int32("priority", body.get("priority", 0))
    with contextlib.suppress(KeyError, ValueError):
        return _int32("X-Vllm-Priority", int(request.headers["x-vllm-priority"]))
    return priority


def _int32(name: str, value: object) -> int:
    if not isinstance(value, int) or value not in _PRIORITIES:
        raise HTTPException(400, f"{name} must be an integer from {_PRIORITIES[0]} to {_PRIORITIES[-1]}")
    return value


def _required(body: Json, field: str) -> str:
    if not (value := body.get(field)) or not isinstance(value, str):
        raise HTTPException(400, f"{field} must be a string that is not empty")
    return value


async def _error(_: Request, error: HTTPException) -> Response:
    kind = "NotFoundError" if error.status_code == 404 else "BadRequestError"
    details = {"message": error.detail, "type": kind, "param": None, "code": error.status_code}
    return JSONResponse({"error": details}, error.status_code)
