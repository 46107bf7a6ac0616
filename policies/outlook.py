"""How long jobs can expect to wait, if every forecast holds and nobody else comes."""

import heapq
import itertools
from collections.abc import Iterable, Iterator

from policies.job import Job
from policies.placement import Placement
from policies.rates import Rates

_MAX_JOBS_SUMMED = 512


def remaining_s(job: Job, rates: Rates, now_s: float) -> float:
    """Of a running job."""
    if tokens := job.produced_tokens(now_s):
        return rates.of(job.lane).seconds(0, job.length.remaining(tokens))
    elapsed_s = now_s - job.started_s if job.started_s is not None else 0.0
    return max(job.size_s - elapsed_s, job.size_s / 4)


def expected_waits(
    lane: str, in_order: Iterable[Job], placement: Placement, rates: Rates, now_s: float
) -> Iterator[tuple[Job, float]]:
    free_in_s = []  # a heap, with an entry for each slot
    for host in placement.serving(lane):
        load_s = 0.0 if host.residency.is_ready(lane) else rates.of(lane).load_s
        free_in_s += [remaining_s(job, rates, now_s) for job in host.rivals(lane)]
        free_in_s += [load_s] * host.free_slots(lane)
    heapq.heapify(free_in_s)
    for job in in_order:
        yield job, heapq.heapreplace(free_in_s, free_in_s[0] + job.size_s)


def wait_behind_s(job: Job, ahead: Iterable[Job], placement: Placement, rates: Rates, now_s: float) -> float:
    """Looks at a bounded number of the jobs ahead, so it errs on the short side."""
    queue = itertools.chain(itertools.islice(ahead, _MAX_JOBS_SUMMED), [job])
    *_, (_, wait_s) = expected_waits(job.lane, queue, placement, rates, now_s)
    return wait_s
