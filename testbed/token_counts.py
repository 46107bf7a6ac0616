"""Whether guidellm's reports and Headway's records give the same requests the same token counts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Tokens(NamedTuple):
    prompt: int
    output: int


@dataclass(frozen=True, slots=True)
class Counts:
    answered: Counter[Tokens]  # not totals, in which two mistakes could cancel
    errors: list[str]


def from_report(report: Mapping[str, Any]) -> Counts:
    (benchmark,) = report["benchmarks"]
    requests = benchmark["requests"]
    return Counts(
        Counter(
            Tokens(each["prompt_tokens"] or 0, each["output_tokens"] or 0) for each in requests["successful"]
        ),
        [each["info"]["error"] or state for state in ("errored", "incomplete") for each in requests[state]],
    )


def from_records(records: Sequence[Mapping[str, Any]]) -> Counts:
    answered = [each for each in records if (each["outcome"], each["status"]) == ("completed", 200)]
    return Counts(
        Counter(Tokens(each["prompt_tokens"], each["output_tokens"]) for each in answered),
        [f"{each['outcome']}, status {each['status']}" for each in records if each not in answered],
    )


def faults(views: Mapping[str, Counts], requests: int) -> Iterator[str]:
    """The first view is the one that the others must equal."""
    baseline_name, baseline = next(iter(views.items()))
    for name, counts in views.items():
        if counts.errors:
            yield f"{name}: {len(counts.errors)} failed, the first with {counts.errors[0]!r}"
        if counts.answered.total() != requests:
            yield f"{name}: {counts.answered.total()} of {requests} requests were answered"
        if any(0 in tokens for tokens in counts.answered):
            yield f"{name}: an answer has no token count"
        if unmatched := counts.answered - baseline.answered:
            yield f"{name}: {list(unmatched.elements())} are not in {baseline_name}"
