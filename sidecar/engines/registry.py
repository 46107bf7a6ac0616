"""Every engine that Headway knows. To add one, subclass `Engine` in a new file and list it here."""

from collections.abc import Collection

import httpx

from policies.queue_key import DEFAULT_QUEUE, QueueKey
from sidecar.engines import llamacpp, llamaswap, ollama, sglang, vllm
from sidecar.engines.base import Engine
from sidecar.protocols import Work

# Detection tries them in this order. llama-swap is first because it also answers Ollama's /api/version.
ENGINES: list[type[Engine]] = [
    llamaswap.LlamaSwap,
    ollama.Ollama,
    llamacpp.LlamaCpp,
    sglang.SGLang,
    vllm.Vllm,
]


def kinds() -> list[str]:
    """The choices of a backend's `kind` setting."""
    return ["auto", *(engine.kind for engine in ENGINES), Engine.kind]


def engine_class(kind: str) -> type[Engine]:
    """The generic engine for `openai` and `auto`."""
    return next((engine for engine in ENGINES if engine.kind == kind), Engine)


async def detect(http: httpx.AsyncClient, slots: int | None) -> Engine:
    """Raises Unhealthy or httpx.HTTPError."""
    for candidate in ENGINES:
        if await (engine := candidate(http, slots)).recognises():
            return engine
    return Engine(http, slots)


def queue_key_among(engines: Collection[Engine], work: Work) -> QueueKey:
    """The fleet's model queue for a request. Where all have the same one model, any name means that model."""
    queue_key = max((engine.queue_key(work) for engine in engines), default=DEFAULT_QUEUE)
    if queue_key.model:
        return queue_key
    bases = {base for engine in engines for base in engine.model_list.bases}
    return QueueKey(bases.pop()) if len(bases) == 1 else DEFAULT_QUEUE
