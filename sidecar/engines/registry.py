"""Which engine a server is, and which model queue a request takes among several engines."""

from collections.abc import Collection

import httpx

from policies.queue_key import DEFAULT_QUEUE, QueueKey
from sidecar.engines.base import Engine
from sidecar.engines.llamacpp import LlamaCpp
from sidecar.engines.llamaswap import LlamaSwap
from sidecar.engines.ollama import Ollama
from sidecar.engines.sglang import SGLang
from sidecar.engines.vllm import Vllm
from sidecar.protocols import Work

_ENGINES = (LlamaSwap, Ollama, LlamaCpp, SGLang, Vllm)  # in the order tried: llama-swap has /api/version too


def engine_of_kind(kind: str, http: httpx.AsyncClient, slots: int | None) -> Engine:
    """The generic engine for `openai` and `auto`."""
    return next((engine for engine in _ENGINES if engine.kind == kind), Engine)(http, slots)


async def detect(http: httpx.AsyncClient, slots: int | None) -> Engine:
    """Raises Unhealthy or httpx.HTTPError."""
    for kind in _ENGINES:
        if await (engine := kind(http, slots)).recognises():
            return engine
    return Engine(http, slots)


def queue_key_among(engines: Collection[Engine], work: Work) -> QueueKey:
    """The fleet's model queue for a request. Where all have the same one model, any name means that model."""
    if (
        queue_key := max((engine.queue_key(work) for engine in engines), default=DEFAULT_QUEUE)
    ) != DEFAULT_QUEUE:
        return queue_key
    bases = {base for engine in engines for base in engine.model_list.bases}
    return QueueKey(bases.pop()) if len(bases) == 1 else DEFAULT_QUEUE
