"""Public traces on eight simulated vLLM engines: Headway against two load balancers.

A trace is replayed faster or slower, whole. Load 1.0 is least-requests' peak throughput: the rate at which it
completes the middle 80% of that trace when offered all of it at once, so with no engine ever idle. The traces
have no text, so forecasts are drawn to be as good as the real predictor's. A refusal counts as a miss.
"""

import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import click

from policies.config import DEFAULT_CLASSES, ClassConfig, PauseConfig, Routing, SchedulerConfig
from policies.endpoints.prefixes import PrefixIndex
from policies.job import Job, ServiceClass
from policies.ordering import Fair
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.report import spread
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.workload import Request, as_burst, at_rate
from sidecar.config import Settings
from sidecar.tools.simulate.sources import read_source

FLEET = [BatchingSpec()] * 8


@dataclass(frozen=True, slots=True)
class Trace:
    file: str
    ttft_s: float
    token_s: float = 0.1

    @property
    def targets(self) -> ClassConfig:
        return replace(DEFAULT_CLASSES[ServiceClass.STANDARD], ttft_s=self.ttft_s, token_s=self.token_s)


TRACES = {
    "Azure conversation": Trace("azure_2023_conv.csv.gz", 2.0),
    "Azure code": Trace("azure_2023_code.csv.gz", 2.0),
    "Mooncake": Trace("mooncake_conversation.jsonl.gz", 10.0),
}


@dataclass(frozen=True, slots=True)
class Figures:
    met: float  # the share of requests that met both targets
    goodput_per_s: float
    mean_latency_s: float
    hit_rate: float  # of prompt tokens
    missed_waits_s: tuple[float, float] | None  # the median and p99 queue time of those that missed
    refused: int


def read_trace(folder: Path, trace: Trace) -> list[Request]:
    return read_source([str(folder / trace.file)], Settings()).requests


def rules_for(trace: Trace) -> SchedulerConfig:
    """The defaults, with the trace's targets."""
    return SchedulerConfig(
        pausing=PauseConfig(), classes={**DEFAULT_CLASSES, ServiceClass.STANDARD: trace.targets}
    )


def peak_per_s(requests: Sequence[Request]) -> float:
    rows = simulate_direct(as_burst(requests), FLEET).rows
    ends_s = statistics.quantiles((row.latency_s for row in rows), n=10)
    return 0.8 * len(rows) / (ends_s[-1] - ends_s[0])


def measure(requests: Sequence[Request], trace: Trace, per_s: float, routing: Routing) -> Figures:
    timed = at_rate(requests, per_s)
    if routing is Routing.EXPECTED_FINISH:
        rows = simulate(timed, FLEET, Fair(rules_for(trace))).rows
    else:
        rows = simulate_direct(timed, FLEET, routing).rows
    missed = [row for row in rows if not row.meets(trace.targets)]
    met, waits = 1 - len(missed) / len(rows), spread(row.queue_s for row in missed)
    return Figures(
        met,
        met * per_s,
        statistics.fmean(row.latency_s for row in rows),
        sum(row.cached_tokens for row in rows) / sum(request.prompt_tokens for request in requests),
        (waits.p50, waits.p99) if waits else None,
        sum(row.error is not None for row in rows),
    )


def shared_cache_hit_rate(requests: Sequence[Request]) -> float:
    """One LRU cache as large as all the engines' together, with none of it taken by running answers."""
    cache, hit_tokens = PrefixIndex(), 0
    cache.max_tokens = sum(spec.kv_tokens for spec in FLEET)
    for each in requests:
        job = Job(
            id="",
            arrival_s=0,
            prompt_tokens=each.prompt_tokens,
            blocks=each.blocks,
            block_tokens=each.block_tokens,
        )
        hit_tokens += cache.cached_tokens(job)
        cache.use(job)
    return hit_tokens / sum(request.prompt_tokens for request in requests)


def report(folder: Path, name: str) -> list[str]:
    trace = TRACES[name]
    requests = read_trace(folder, trace)
    peak = peak_per_s(requests)

    def at(load: float, routing: Routing = Routing.EXPECTED_FINISH) -> Figures:
        return measure(requests, trace, load * peak, routing)

    def lines() -> Iterator[str]:
        yield f"{name}: load 1.0 is {peak:.1f} requests a second"
        ours, least = at(0.5), at(0.5, Routing.LEAST_REQUESTS)
        ratio = ours.mean_latency_s / least.mean_latency_s
        yield f"  0.5  mean latency {ours.mean_latency_s:.2f} s, {ratio:.3f} of least-requests'"
        if any(request.blocks for request in requests):
            ours, least, shared = at(0.8), at(0.8, Routing.LEAST_REQUESTS), shared_cache_hit_rate(requests)
            yield (
                f"  0.8  prefix hits {ours.hit_rate:.1%}, {ours.hit_rate / shared:.1%} of a shared cache's "
                f"{shared:.1%}; least-requests {least.hit_rate:.1%}"
            )
        for load in (1.0, 1.2):
            ours = at(load)
            yield f"  {load}  {ours.met:.1%} met both, {ours.goodput_per_s:.1f}/s; {ours.refused} refused"
            if ours.missed_waits_s:
                yield "       the rest waited {:.1f} s at the median and {:.1f} s at p99".format(
                    *ours.missed_waits_s
                )
            for routing in (Routing.ROUND_ROBIN, Routing.LEAST_REQUESTS):
                met = at(load, routing).met
                yield f"       {routing}: {met:.1%}, so {ours.met / met:.2f} times its goodput"

    return list(lines())


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    with ProcessPoolExecutor() as pool:
        for lines in pool.map(report, [folder] * len(TRACES), TRACES):
            click.echo("\n".join(lines))


if __name__ == "__main__":
    main()
