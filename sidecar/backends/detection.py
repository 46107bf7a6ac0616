"""Which engine a server is, and which lane a request takes among several engines."""

from collections.abc import Collection

import httpx

from sidecar.backends.engine import Engine
from sidecar.backends.llamacpp import LlamaCpp
from sidecar.backends.llamaswap import LlamaSwap
from sidecar.backends.ollama import Ollama
from sidecar.backends.sglang import SGLang
from sidecar.backends.vllm import Vllm
from sidecar.dialects import Work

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


def lane_among(engines: Collection[Engine], work: Work) -> str:
    """The fleet's lane for a request. Where all have the same one model, any name means that model."""
    if lane := max((engine.lane(work) for engine in engines), default=""):
        return lane
    bases = {base for engine in engines for base in engine.catalogue.bases}
    return bases.pop() if len(bases) == 1 else ""
