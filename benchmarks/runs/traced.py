"""Real coding-agent runs on simulated vLLM engines: Headway against direct, a router and fixed caps.

TRACE is agent_sessions.jsonl.gz. Each client plays runs one after another, with their recorded times for
tools and people. There are as many clients as make their prompts, on average, the stated multiple of the
engines' caches. A run is cut where it outgrows a context of 262,144 tokens.

The router and the caps are told which run a request belongs to, and when it ends or waits for a person.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial

import click

from policies.config import PauseConfig, SchedulerConfig
from policies.ordering import Fair
from policies.simulation import arrivals
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.report import spread
from policies.simulation.simulator import Result, simulate, simulate_direct, simulate_run_router
from policies.simulation.workload import Request, as_run, closed_loops
from sidecar.config import Settings
from sidecar.tools.simulate.sources import read_source

ENGINE = BatchingSpec()
_CONTEXT_TOKENS = 262_144
_GPU_HOURS = 8.0  # for each cell
_CAPS = (2, 3, 4, 5, 6, 8, 12)  # for each engine; the affinity router is the one with no cap


@dataclass(frozen=True, slots=True)
class Figures:
    steps_per_s: float
    hit_share: float
    p99_run_s: float


@cache
def read_runs(path: str, half: int) -> list[list[Request]]:
    """Every other run. A step's `arrival_s` is its gap."""
    runs = []
    for _, steps in itertools.groupby(read_source([path], Settings()).requests, lambda step: step.session):
        first, *rest = (replace(step, follows=None, blocks=()) for step in steps)
        runs.append(list(itertools.takewhile(_fits, [replace(first, arrival_s=0.0), *rest])))
    return [run for run in runs[half::2] if run]


def _fits(step: Request) -> bool:
    return step.prompt_tokens + step.output_tokens <= _CONTEXT_TOKENS


def workload(runs: Sequence[Sequence[Request]], gpus: int, multiple: float, span_s: float) -> list[Request]:
    steps = [step for run in runs for step in run]
    mean_tokens = statistics.fmean(step.prompt_tokens for step in steps)
    drawn = enumerate(arrivals.shuffled(runs, seed=0))

    def client() -> Iterator[Request]:
        """With enough to do for the whole span, however quickly it is answered."""
        left_s = span_s
        for session, run in drawn:
            for step in as_run(run, session):
                yield step
                if (left_s := left_s - step.arrival_s - step.output_tokens * ENGINE.step_s) < 0:
                    return

    clients = round(multiple * gpus * ENGINE.kv_tokens / mean_tokens)
    return closed_loops((client() for _ in range(clients)), think_s=None)


def figures(requests: Sequence[Request], result: Result, span_s: float) -> Figures:
    rows = result.rows
    within = [row for row in rows if row.arrival_s + row.latency_s <= span_s]
    run_s: dict[object, float] = {}  # without the time for which it waited for a person
    for request, before, row in zip(requests, [None, *requests], rows, strict=False):
        tool_s = (
            request.arrival_s if before and before.session == request.session and before.calls_tool else 0.0
        )
        run_s[request.session] = run_s.get(request.session, 0.0) + tool_s + row.latency_s
    times = spread(run_s.values())
    assert times
    hit_share = sum(row.cached_tokens for row in within) / sum(row.prompt_tokens or 0 for row in within)
    return Figures(len(within) / span_s, hit_share, times.p99)


def cell(path: str, half: int, gpus: int, multiple: float) -> str:
    span_s, fleet = 3600 * _GPU_HOURS / math.sqrt(gpus), [ENGINE] * gpus
    requests = workload(read_runs(path, half), gpus, multiple, span_s)
    measure = partial(figures, requests, span_s=span_s)
    direct, router = measure(simulate_direct(requests, fleet)), measure(simulate_run_router(requests, fleet))
    ours = measure(simulate(requests, fleet, Fair(SchedulerConfig(pausing=PauseConfig()))))
    caps = {cap: measure(simulate_run_router(requests, fleet, cap)) for cap in _CAPS if cap < 5 * multiple}
    cap, best = max([("none", router), *caps.items()], key=lambda each: each[1].steps_per_s)
    sides = direct, router, best, ours
    return " | ".join(
        (
            f"| {gpus} | {multiple:g} | {direct.steps_per_s:.3f}",
            *(f"{each.steps_per_s / direct.steps_per_s:.2f}" for each in (router, ours)),
            f"{ours.steps_per_s / best.steps_per_s:.2f} ({cap})",
            " / ".join(f"{each.hit_share:.2f}" for each in sides),
            " / ".join(f"{each.p99_run_s / 60:.0f}" for each in sides) + " |",
        )
    )


@click.command(help=__doc__)
@click.argument("trace", type=click.Path(exists=True, dir_okay=False))
@click.option("--tuning", is_flag=True, help="Use the half of the runs on which the constants were chosen.")
def traced(trace: str, tuning: bool) -> None:
    click.echo(
        "| GPUs | Working set | Direct, steps/s | Router | Headway | Of the best cap | Hits | p99 run, min |"
    )
    click.echo("|--:|--:|--:|--:|--:|--:|--:|--:|")
    cells = zip(*itertools.product((1, 8), (0.5, 1, 2, 4)), strict=True)
    with ProcessPoolExecutor() as pool:
        for line in pool.map(partial(cell, trace, int(not tuning)), *cells):
            click.echo(line)
