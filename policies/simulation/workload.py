"""What the simulator is asked to serve, and ways to time it. Of a closed loop, they move only the start."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from policies.estimates.length import UNFORECAST, Length
from policies.job import Quota, ServiceClass
from policies.queue_key import DEFAULT_QUEUE, QueueKey
from policies.simulation import arrivals
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.slot_engine import EngineSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompt_tokens: int
    output_tokens: int  # the truth, which the scheduler never sees; 0 for an embedding
    length: Length = UNFORECAST  # the forecast, which it does
    arrival_s: float = 0.0
    follows: int | None = None  # the place of an earlier request: `arrival_s` then counts from its end
    tenant: str = "default"
    quota: Quota = field(default_factory=Quota)
    service_class: ServiceClass = ServiceClass.STANDARD
    queue_key: QueueKey = DEFAULT_QUEUE
    session: Hashable | None = None
    unchanged_tokens: float = math.inf  # as a job's
    calls_tool: bool = False
    adapter: str | None = None
    blocks: Sequence[int] = ()  # as a job's
    block_tokens: int = 512
    streams: bool = True
    deadline_s: float | None = None  # from its arrival


def offered_load(requests: Sequence[Request], spec: EngineSpec | BatchingSpec) -> float:
    """Work over the time in which it arrives. At 1 the engine just keeps up; a burst's is infinite."""
    times_s = _starts_s(requests)
    span_s = max(times_s) - min(times_s)
    return work_s(requests, spec) / span_s if span_s else math.inf


def as_burst(requests: Iterable[Request]) -> list[Request]:
    return _timed(requests, arrivals.burst())


def as_poisson(
    requests: Sequence[Request], load: float, spec: EngineSpec | BatchingSpec, seed: int
) -> list[Request]:
    total_s, starts = work_s(requests, spec), len(_starts_s(requests))
    return _timed(requests, arrivals.poisson(load * starts / total_s if total_s else math.inf, seed))


def at_load(requests: Sequence[Request], load: float, spec: EngineSpec | BatchingSpec) -> list[Request]:
    """The same pattern of arrivals, faster or slower. A burst stays one."""
    stretch = offered_load(requests, spec) / load
    if stretch == math.inf:
        return list(requests)
    return _timed(requests, (at_s * stretch for at_s in _starts_s(requests)))


def at_rate(requests: Sequence[Request], per_s: float) -> list[Request]:
    """The same pattern of arrivals, which must be in order and not all at once."""
    times_s = _starts_s(requests)
    stretch = len(requests) / per_s / (times_s[-1] - times_s[0])
    return _timed(requests, ((at_s - times_s[0]) * stretch for at_s in times_s))


def closed_loops(clients: Iterable[Iterable[Request]], think_s: float | None = 0.0) -> list[Request]:
    """Each client sends its first request when that says, and each other `think_s` after the last ended.

    With None, each request's own `arrival_s` is that gap.
    """
    requests: list[Request] = []
    for client in clients:
        for step, request in enumerate(client):
            gap_s = request.arrival_s if think_s is None else think_s
            requests.append(replace(request, follows=len(requests) - 1, arrival_s=gap_s) if step else request)
    return requests


def as_run(steps: Iterable[Request], session: Hashable, opening: Sequence[int] = ()) -> list[Request]:
    """Gives each step the blocks of the one before, as far as they are unchanged. The first has `opening`."""
    run, blocks = list[Request](), list(opening)
    for number, step in enumerate(steps):
        blocks = blocks[: int(min(step.unchanged_tokens, step.prompt_tokens)) // step.block_tokens]
        blocks += (
            hash((session, number, each))
            for each in range(len(blocks), step.prompt_tokens // step.block_tokens)
        )
        run.append(replace(step, session=session, blocks=blocks))
    return run


def with_true_lengths(requests: Iterable[Request]) -> list[Request]:
    """What an oracle would forecast."""
    return [replace(request, length=exactly(request.output_tokens)) for request in requests]


def exactly(tokens: float) -> Length:
    return Length(tokens, tokens, tokens, tokens)


def work_s(requests: Sequence[Request], spec: EngineSpec | BatchingSpec) -> float:
    """The engine's time for all of them, with every batch full and no run's prompt evicted."""
    has_cache = spec.prompt_cache if isinstance(spec, EngineSpec) else spec.prefix_cache
    cached = [_repeated_tokens(request, requests) if has_cache else 0 for request in requests]
    if isinstance(spec, BatchingSpec):
        return sum(
            (each.prompt_tokens - tokens + each.output_tokens) * spec.token_s
            + (each.prompt_tokens**2 - tokens**2) * spec.attention_s / 2
            + each.output_tokens * (each.prompt_tokens * spec.kv_read_s + spec.step_s / spec.max_running)
            for each, tokens in zip(requests, cached, strict=True)
        )
    step_s = (1 + spec.batch_slowdown * (spec.slots - 1)) / spec.decode_tokens_per_s
    prefill_s = (sum(request.prompt_tokens for request in requests) - sum(cached)) / spec.prefill_tokens_per_s
    return prefill_s + sum(max(request.output_tokens - 1, 0) for request in requests) * step_s / spec.slots


def _repeated_tokens(request: Request, requests: Sequence[Request]) -> float:
    if request.follows is None or request.session is None:
        return 0
    return min(requests[request.follows].prompt_tokens, request.prompt_tokens, request.unchanged_tokens)


def _starts_s(requests: Iterable[Request]) -> list[float]:
    return [request.arrival_s for request in requests if request.follows is None]


def _timed(requests: Iterable[Request], starts_s: Iterator[float]) -> list[Request]:
    return [replace(each, arrival_s=next(starts_s)) if each.follows is None else each for each in requests]
