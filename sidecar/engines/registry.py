"""Every engine that Headway knows. To add one, subclass `Engine` in a new file and list it here."""

from collections.abc import Awaitable, Callable, Collection

import httpx

from policies.queue_key import DEFAULT_QUEUE, QueueKey
from sidecar.engines import llamacpp, llamacpp_python, llamaswap, ollama, sglang, vllm
from sidecar.engines.base import UNANSWERED, Engine
from sidecar.protocols import Work

# Detection tries them in this order. llama-swap precedes Ollama, whose /api/version it also answers.
ENGINES: list[type[Engine]] = [
    llamacpp_python.LlamaCppPython,
    llamaswap.LlamaSwap,
    ollama.Ollama,
    llamacpp.LlamaCpp,
    sglang.SGLang,
    vllm.Vllm,
]
_MAX_TIMEOUTS = 2  # of one detection, since each question to a frozen server takes seconds


def kinds() -> list[str]:
    """The choices of a backend's `kind` setting."""
    return ["auto", *(engine.kind for engine in ENGINES), Engine.kind]


def engine_class(kind: str) -> type[Engine]:
    """The generic engine for `openai` and `auto`."""
    return next((engine for engine in ENGINES if engine.kind == kind), Engine)


async def detect(generic: Engine, read_listing: Callable[[], Awaitable[None]]) -> Engine:
    """`generic` itself if the server is none of ours. Raises Unhealthy or httpx.HTTPError if it may yet be.

    `read_listing` has `generic` list the models, once that is known not to be an engine which it interrupts.
    """
    failures: list[Exception] = []

    async def says_yes(question: Awaitable[bool | None]) -> bool:
        try:
            return bool(await question)
        except UNANSWERED as failure:
            failures.append(failure)
            if sum(isinstance(each, httpx.TimeoutException) for each in failures) >= _MAX_TIMEOUTS:
                raise
            return False

    candidates = [each(generic.http, generic.fixed_slots) for each in ENGINES]
    for engine in (each for each in candidates if each.listing_interrupts):
        if await says_yes(engine.recognises()):
            return engine
    await says_yes(read_listing())
    for engine in (each for each in candidates if not each.listing_interrupts):
        if await says_yes(engine.recognises_listing(generic)) or await says_yes(engine.recognises()):
            return engine
    if failures:
        raise failures[0]
    return generic


def queue_key_among(engines: Collection[Engine], work: Work) -> QueueKey:
    """The fleet's model queue for a request. Where all have the same one model, any name means that model."""
    queue_key = max((engine.queue_key(work) for engine in engines), default=DEFAULT_QUEUE)
    if queue_key.model:
        return queue_key
    bases = {base for engine in engines for base in engine.model_list.bases}
    return QueueKey(bases.pop()) if len(bases) == 1 else DEFAULT_QUEUE
