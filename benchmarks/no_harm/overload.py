"""A production trace at more than the simulated vLLM can serve: who still meets their targets?

The engine has the defaults of `BatchingSpec`, and its saturation is the rate at which it clears the same
requests as one burst. Prompts are filler of the trace's lengths, and nothing in a request shows how long its
answer will be. The simulator then runs the same requests twice: with the forecasts that the proxy made, and
with the drawn ones that it gives any trace.
"""

import bisect
import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.no_harm.client import OpenLoop, Workload, send, senders
from benchmarks.no_harm.report import against_bound
from benchmarks.no_harm.sides import Proxy
from benchmarks.no_harm.stand_in import StandIn
from benchmarks.no_harm.verdict import Verdict, judge
from benchmarks.no_harm.workloads import chat, filler
from policies.job import ServiceClass
from policies.ordering import Fair
from policies.simulation.batching_engine import BatchingEngine, BatchingSpec
from policies.simulation.engine_model import EngineJob
from policies.simulation.report import Row
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.workload import Request, at_rate
from sidecar.config import Settings
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.demo.server import MODEL
from sidecar.tools.simulate.sources import read_source

LOAD = 1.2
MIN_GAIN = 2.0
WORK_S = 180.0
_ENGINE = BatchingSpec()
_TEMPLATE_TOKENS = 3  # that the stand-in puts around one turn
_MOST_PER_S = 100  # more than it serves of any production trace
_PATIENCE_S = 3 * WORK_S


@dataclass(frozen=True, slots=True)
class Comparison:
    name: str
    direct_on_target: float
    on_target: float
    verdict: Verdict

    @property
    def passes(self) -> bool:
        gains = self.on_target >= MIN_GAIN * self.direct_on_target
        return gains and self.verdict.worst.ratio <= 1 and not self.verdict.lost


def overloading(trace: Path, seed: int) -> list[Request]:
    """As much of the trace's start as is `WORK_S` of work, sped up or slowed to `LOAD`. Raises `BadInput`."""
    source = read_source([str(trace)], Settings(), seed)
    requests = source.requests[: round(_MOST_PER_S * WORK_S)]
    if not source.timed or not requests[-1].arrival_s:
        raise BadInput(f"{printable(str(trace))} is not a trace: it has no arrival times")
    count = bisect.bisect(range(1, len(requests)), WORK_S, key=lambda count: _clearing_s(requests[:count]))
    return at_rate(requests[: count + 1], LOAD * (count + 1) / _clearing_s(requests[: count + 1]))


def compare(requests: Sequence[Request], checkout: Path | None, seed: int) -> list[Comparison]:
    """The measured comparison comes first. With no `checkout` both of its sides are direct."""
    rng = random.Random(f"overload {seed}")
    prompts = (filler(max(each.prompt_tokens - _TEMPLATE_TOKENS, 1), rng) for each in requests)
    bodies = [
        {**chat(MODEL, prompt, stream=True), "output_tokens": max(each.output_tokens, 1)}
        for each, prompt in zip(requests, prompts, strict=True)
    ]
    workload = Workload(bodies, _arrivals(requests))

    with senders(2) as clients, contextlib.ExitStack() as stack:
        reference, engine = (stack.enter_context(StandIn(_ENGINE)) for _ in range(2))
        front = stack.enter_context(Proxy(engine.url, checkout)) if checkout else engine
        runs = [clients.submit(send, server.port, workload, _PATIENCE_S) for server in (reference, front)]
        direct, other = (each.result() for each in runs)
        name = "The real proxy" if checkout else "Control: direct again"
        comparisons = [_compared(name, requests, direct, other)]
        if checkout:
            front.stop()  # which writes the last records
            logged = read_source([str(front.folder / "log")], Settings(), seed).requests
            comparisons.append(_simulated("The simulator, with the proxy's forecasts", logged))
    return [*comparisons, _simulated("The simulator, with drawn forecasts", requests)]


def table(comparisons: Sequence[Comparison]) -> Iterator[str]:
    yield (
        "| Before a simulated vLLM | On target, direct | Through Headway | Throughput | Mean latency "
        "| Worst wait, of its bound | Refused or cut |"
    )
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for each in comparisons:
        verdict = each.verdict
        yield (
            f"| {each.name} | {each.direct_on_target:.1%} | {each.on_target:.1%} "
            f"| {verdict.throughput_ratio:.3f} | {verdict.latency_ratio:.3f} "
            f"| {against_bound(verdict.worst)} | {sum(verdict.lost.values())} |"
        )


def _simulated(name: str, requests: Sequence[Request]) -> Comparison:
    scheduled = simulate(requests, _ENGINE, Fair(Settings().scheduler_config()))
    return _compared(name, requests, simulate_direct(requests, _ENGINE).rows, scheduled.rows)


def _compared(
    name: str, requests: Sequence[Request], direct: Sequence[Row], other: Sequence[Row]
) -> Comparison:
    sizes_s = [_clearing_s([each]) for each in requests]
    verdict = judge(direct, other, _arrivals(requests), sizes_s)
    return Comparison(name, _on_target(direct), _on_target(other), verdict)


def _on_target(rows: Sequence[Row]) -> float:
    targets = Settings().scheduler_config().classes[ServiceClass.STANDARD]
    answered = (row for row in rows if row.error is None)
    met = (targets.is_met(row.ttft_s or row.latency_s, row.latency_s, row.output_tokens) for row in answered)
    return sum(met) / len(rows)


def _arrivals(requests: Sequence[Request]) -> OpenLoop:
    return OpenLoop([each.arrival_s for each in requests])


def _clearing_s(requests: Sequence[Request]) -> float:
    """The engine's time for them as one burst. The whole simulator would take minutes to say."""
    engine, now_s = BatchingEngine(_ENGINE), 0.0
    for each in requests:
        engine.submit(EngineJob(each.prompt_tokens, each.output_tokens), now_s)
    while (due_s := engine.next_event_s) is not None:
        engine.advance(now_s := due_s)
    return now_s
