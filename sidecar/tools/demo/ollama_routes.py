"""The routes of a simulated Ollama, which also takes llama.cpp's /completion."""

import functools
import hashlib
import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException

from policies.simulation.engine_model import EngineJob
from policies.simulation.slot_engine import SlotEngine
from sidecar.protocols import read_prompt
from sidecar.tools.demo import answers
from sidecar.tools.demo.exchange import read_json, streamed, whole
from sidecar.tools.demo.live_engine import LiveEngine
from sidecar.tools.demo.replies.anthropic import AnthropicMessage
from sidecar.tools.demo.replies.base import Json, Reply
from sidecar.tools.demo.replies.errors import error_body
from sidecar.tools.demo.replies.llamacpp import LlamaCppCompletion
from sidecar.tools.demo.replies.ollama import OllamaChat, OllamaGenerate, timestamp
from sidecar.tools.demo.replies.openai import OpenAiChat, OpenAiCompletion
from sidecar.tools.demo.replies.responses import OpenAiResponse

_OLLAMA_VERSION = "0.24.0"
_CONTEXT_TOKENS = 4096
_DETAILS = {
    "parent_model": "",
    "format": "gguf",
    "family": "simulated",
    "families": ["simulated"],
    "parameter_size": "0",
    "quantization_level": "none",
}
_REPLIES: dict[str, type[Reply]] = {
    "/v1/chat/completions": OpenAiChat,
    "/v1/completions": OpenAiCompletion,
    "/v1/responses": OpenAiResponse,
    "/v1/messages": AnthropicMessage,
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
    "/completion": LlamaCppCompletion,
}


def create_app(engine: LiveEngine[SlotEngine], models: Sequence[str]) -> FastAPI:
    routes = _Routes(engine, [_tagged(model) for model in models])
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _error})
    for path, reply_type in _REPLIES.items():
        app.add_route(path, functools.partial(routes.generate, reply_type), ["POST"])
    app.add_route("/api/embed", routes.ollama_embed, ["POST"])
    app.add_route("/v1/embeddings", routes.openai_embed, ["POST"])
    app.add_route("/api/show", routes.show, ["POST"])
    app.add_route("/api/tags", routes.tags)
    app.add_route("/api/ps", routes.resident)
    app.add_route("/v1/models", routes.openai_models)
    app.add_route("/api/version", lambda _: JSONResponse({"version": _OLLAMA_VERSION}))
    app.add_route("/", lambda _: PlainTextResponse("Ollama is running"))
    return app


class _Routes:
    def __init__(self, engine: LiveEngine[SlotEngine], models: list[str]) -> None:
        self._engine = engine
        self._models = models
        self._created = int(time.time())
        self._modified_at = timestamp()

    async def generate(self, reply_type: type[Reply], request: Request) -> Response:
        body = await read_json(request)
        model = self._models[0] if reply_type is LlamaCppCompletion else self._model_of(body)
        prompt = read_prompt(body)
        if body.get("template"):  # taken for one that passes the prompt on as it is
            prompt = answers.unrender(prompt)
        if body.get("_debug_render_only"):
            return JSONResponse({"_debug_info": {"rendered_template": answers.render(prompt)}})
        answer = answers.answer(prompt, body.get("output_tokens"))
        job = EngineJob(answer.prompt_tokens, len(answer.tokens), model, answer.conversation)
        reply = reply_type(body, answer, job)
        stream = body.get("stream")
        if reply.streams_by_default if stream is None else stream:
            return streamed(self._engine, job, reply, answer.tokens)
        return whole(self._engine, job, reply.whole)

    async def ollama_embed(self, request: Request) -> Response:
        body = await read_json(request)
        job, vectors = self._embedding(body)
        reply = {"model": body["model"], "embeddings": vectors, "prompt_eval_count": job.prompt_tokens}
        return whole(self._engine, job, lambda: reply)

    async def openai_embed(self, request: Request) -> Response:
        body = await read_json(request)
        job, vectors = self._embedding(body)
        reply = {
            "object": "list",
            "data": [
                {"object": "embedding", "embedding": vector, "index": index}
                for index, vector in enumerate(vectors)
            ],
            "model": body["model"],
            "usage": {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens},
        }
        return whole(self._engine, job, lambda: reply)

    async def show(self, request: Request) -> Response:
        body = await read_json(request)
        self._model_of({"model": body.get("model") or body.get("name")})  # `ollama run` asks by `name`
        return JSONResponse(
            {
                "modelfile": "",
                "template": "{{ .Prompt }}",
                "details": _DETAILS,
                "model_info": {
                    "general.architecture": "simulated",
                    "simulated.context_length": _CONTEXT_TOKENS,
                },
                "capabilities": ["completion"],
                "modified_at": self._modified_at,
            }
        )

    async def tags(self, _: Request) -> Response:
        return JSONResponse(
            {"models": [_entry(name) | {"modified_at": self._modified_at} for name in self._models]}
        )

    async def resident(self, _: Request) -> Response:
        model = self._engine.model
        names = model.resident_models if model.spec.slots_per_model else self._models
        state = {"expires_at": "2200-01-01T00:00:00Z", "size_vram": 0, "context_length": _CONTEXT_TOKENS}
        return JSONResponse({"models": [_entry(name) | state for name in names]})

    async def openai_models(self, _: Request) -> Response:
        entry = {"object": "model", "created": self._created, "owned_by": "library"}
        return JSONResponse({"object": "list", "data": [{"id": name} | entry for name in self._models]})

    def _model_of(self, body: Json) -> str:
        name = body.get("model")
        if not name or not isinstance(name, str):
            raise HTTPException(400, "model is required")
        if _tagged(name) not in self._models:
            raise HTTPException(404, f"model '{name}' not found")
        return _tagged(name)

    def _embedding(self, body: Json) -> tuple[EngineJob, list[list[float]]]:
        given = body.get("input") or []
        texts = given if isinstance(given, list) else [given]
        if not all(isinstance(text, str) for text in texts):
            raise HTTPException(400, "invalid input type")
        job = EngineJob(sum(map(answers.count_tokens, texts)), 0, self._model_of(body))
        return job, [answers.embedding(text) for text in texts]


async def _error(request: Request, error: HTTPException) -> Response:
    return JSONResponse(error_body(request.url.path, error.status_code, error.detail), error.status_code)


def _tagged(model: str) -> str:
    return model if ":" in model else f"{model}:latest"


def _entry(name: str) -> Json:
    digest = hashlib.sha256(name.encode()).hexdigest()
    return {"name": name, "model": name, "size": 0, "digest": digest, "details": _DETAILS}
