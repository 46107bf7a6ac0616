"""The matrix's results, as a Markdown table and as JSON. Both have the worst cell first."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from benchmarks.no_harm.sides import Result
from benchmarks.no_harm.verdict import MAX_LATENCY_RATIO, MIN_THROUGHPUT_RATIO, Wait
from policies.simulation.report import summarize


def table(results: Iterable[Result]) -> Iterator[str]:
    yield (
        f"| Backend | Workload | Requests | Throughput (at least {MIN_THROUGHPUT_RATIO}) "
        f"| Mean latency (at most {MAX_LATENCY_RATIO}) | Worst wait, of its bound "
        "| Refused or cut | Verdict |"
    )
    yield "|---|---|--:|--:|--:|--:|--:|---|"
    for result in _worst_first(results):
        backend, verdict = result.cell.backend, result.verdict
        failed = f" ({verdict.failed_directly} failed directly)" if verdict.failed_directly else ""
        columns = (
            f"{backend.name} (simulated)" if backend.simulated else backend.name,
            result.cell.name,
            f"{len(result.direct)}{failed}",
            f"{verdict.throughput_ratio:.3f}",
            f"{verdict.latency_ratio:.3f}",
            against_bound(verdict.worst),
            "; ".join(f"{count}: {cause}" for cause, count in verdict.lost.items()) or "0",
            outcome(result),
        )
        yield f"| {' | '.join(columns)} |"


def outcome(result: Result) -> str:
    return f"FAILS: {', '.join(faults)}" if (faults := result.verdict.faults) else "passes"


def against_bound(wait: Wait) -> str:
    return f"{wait.wait_s:.1f} of {wait.bound_s:.1f} s"


def as_json(results: Iterable[Result]) -> list[dict[str, Any]]:
    return [
        {
            "backend": result.cell.backend.name,
            "simulated": result.cell.backend.simulated,
            "workload": result.cell.name,
            "faults": result.verdict.faults,
            **asdict(result.verdict),
            "direct": {"summary": summarize(result.direct), "rows": result.direct},
            "other": {"summary": summarize(result.other), "rows": result.other},
        }
        for result in _worst_first(results)
    ]


def _worst_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.verdict.harm, reverse=True)
