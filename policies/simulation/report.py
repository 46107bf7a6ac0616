"""Latency and throughput summaries over one row a request, whether measured or simulated."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SHORT_TOKENS = 200  # an answer of fewer tokens is short


@dataclass(frozen=True, slots=True)
class Row:
    """What became of one request."""

    request: int  # its place in the workload, which pairs it with its twin in another run
    arrival_s: float  # from the start of the run
    ttft_s: float | None  # from its arrival; None if no token came
    latency_s: float  # from its arrival to its last byte, or to its failure
    prompt_tokens: int | None  # None if the server did not say
    output_tokens: int
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Spread:
    p50: float
    p95: float
    p99: float
    mean: float


@dataclass(frozen=True, slots=True)
class Group:
    """Times of the requests that succeeded; None where there are none."""

    completed: int
    ttft_s: Spread | None
    latency_s: Spread | None


@dataclass(frozen=True, slots=True)
class LatencySummary:
    requests: int
    errors: dict[str, int]  # how many failed, by cause, commonest first
    duration_s: float  # from the first arrival to the last ending
    requests_per_s: float
    output_tokens_per_s: float
    by_size: dict[str, Group]  # all, short and long


@dataclass(frozen=True, slots=True)
class RunSummary:
    """Of agents' runs. One lasts from its first step's arrival to its last one's end, with its gaps."""

    runs: int
    failed: int  # in any step
    completion_s: Spread | None  # of the others
    all_done_s: float | None  # from the first run's start; None if any failed
    cache_hit_share: float | None  # of the answered steps' prompt tokens; None if unknown


def summarize_runs(runs: Sequence[Sequence[Row]], cached_tokens: int | None = None) -> RunSummary:
    """Each run is its steps' rows, in order. `cached_tokens` is the total over the answered steps."""
    whole = [run for run in runs if all(row.error is None for row in run)]
    starts_s = [run[0].arrival_s for run in whole]
    ends_s = [run[-1].arrival_s + run[-1].latency_s for run in whole]
    prompt_tokens = sum(row.prompt_tokens or 0 for run in runs for row in run if row.error is None)
    return RunSummary(
        runs=len(runs),
        failed=len(runs) - len(whole),
        completion_s=spread(end_s - start_s for start_s, end_s in zip(starts_s, ends_s, strict=True)),
        all_done_s=max(ends_s) - min(starts_s) if whole and len(whole) == len(runs) else None,
        cache_hit_share=None if cached_tokens is None else cached_tokens / max(prompt_tokens, 1),
    )


def summarize(rows: Sequence[Row], baseline: Sequence[Row] | None = None) -> LatencySummary:
    """Summarize a run.

    Answers vary from run to run, so a request's size is that of its twin in `baseline` (by default the
    run itself): every run then has the same requests in each group. One whose twin failed has no size,
    and counts only under "all".
    """
    completed = [row for row in rows if row.error is None]
    size_of = {row.request: size(row) for row in (rows if baseline is None else baseline)}
    start_s = min((row.arrival_s for row in rows), default=0.0)
    duration_s = max((row.arrival_s + row.latency_s for row in rows), default=0.0) - start_s
    per_s = 1 / duration_s if duration_s else 0.0
    return LatencySummary(
        requests=len(rows),
        errors=dict(Counter(row.error for row in rows if row.error is not None).most_common()),
        duration_s=duration_s,
        requests_per_s=len(completed) * per_s,
        output_tokens_per_s=sum(row.output_tokens for row in completed) * per_s,
        by_size={
            "all": group(completed),
            "short": group([row for row in completed if size_of.get(row.request) == "short"]),
            "long": group([row for row in completed if size_of.get(row.request) == "long"]),
        },
    )


def size(row: Row) -> str | None:
    """Whether the answer was "short" or "long"; None if the request failed."""
    if row.error is not None:
        return None
    return "short" if row.output_tokens < SHORT_TOKENS else "long"


def group(completed: Sequence[Row]) -> Group:
    return Group(
        completed=len(completed),
        ttft_s=spread(row.ttft_s for row in completed if row.ttft_s is not None),
        latency_s=spread(row.latency_s for row in completed),
    )


def spread(values: Iterable[float]) -> Spread | None:
    """Percentiles interpolate between neighbours, as NumPy's do."""
    sample = list(values)
    if not sample:
        return None
    cuts = statistics.quantiles(sample, n=100, method="inclusive") if len(sample) > 1 else sample * 99
    return Spread(p50=cuts[49], p95=cuts[94], p99=cuts[98], mean=statistics.fmean(sample))
