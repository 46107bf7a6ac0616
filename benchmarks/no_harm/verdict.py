"""Judges one side's rows against the direct side's.

The bound is that a request waits at most `MAX_FCFS_MULTIPLE` times what first come, first served would have
cost it, plus `STRETCH` times its size. A client sees none of these, so they come from the direct run:

- Its size is its time alone on the engine.
- Its service is its direct twin's time from first token to last, or its size if that is more.
- Its wait, on either side, is the rest of its latency. That includes any pause.
- First come, first served costs it its service, and the longest direct wait among its peers.

Its peers are the requests that it could have changed places with. An engine takes simultaneous ones in any
order, so in an open loop they are those that arrive with it. In a closed loop, where twins arrive at
different times but always find the other clients ahead, they are its round of one request for each client.
"""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.no_harm.client import ClosedLoop, OpenLoop
from policies.simulation.report import Row, summarize

MIN_THROUGHPUT_RATIO = 0.97
MAX_LATENCY_RATIO = 1.05
MAX_FCFS_MULTIPLE = 3
STRETCH = 6
_SIMULTANEOUS_S = 0.05


class NoReference(Exception):
    """The direct side completed nothing."""


@dataclass(frozen=True, slots=True)
class Wait:
    wait_s: float
    bound_s: float

    @property
    def ratio(self) -> float:
        return self.wait_s / self.bound_s


@dataclass(frozen=True, slots=True)
class Verdict:
    throughput_ratio: float
    latency_ratio: float  # of the means, over the requests that both completed; infinite if there are none
    worst: Wait  # the one nearest its bound, or furthest past it
    lost: dict[str, int]  # refused or cut although direct completed them, by cause
    failed_directly: int

    @property
    def faults(self) -> list[str]:
        return [name for name, used in self._allowances_used().items() if used > 1]

    @property
    def harm(self) -> float:
        """The largest share of any allowance that it used. Above 1 it fails."""
        return max(self._allowances_used().values())

    def _allowances_used(self) -> dict[str, float]:
        return {
            "throughput": (1 - self.throughput_ratio) / (1 - MIN_THROUGHPUT_RATIO),
            "latency": (self.latency_ratio - 1) / (MAX_LATENCY_RATIO - 1),
            "wait": self.worst.ratio,
            "lost": math.inf if self.lost else 0.0,
        }


def judge(
    direct: Sequence[Row], other: Sequence[Row], loop: OpenLoop | ClosedLoop, sizes_s: Sequence[float]
) -> Verdict:
    """Each sequence has an entry for every request, in the workload's order."""
    twins = [(twin, row) for twin, row in zip(direct, other, strict=True) if twin.error is None]
    if not twins:
        raise NoReference(direct[0].error)
    losses = {row.request: cause for twin, row in twins if (cause := _loss(twin, row))}
    whole = [(twin.latency_s, row.latency_s) for twin, row in twins if row.request not in losses]
    direct_s, other_s = map(statistics.fmean, zip(*whole, strict=True)) if whole else (1.0, math.inf)

    services_s = [max(size_s, _decode_s(twin)) for twin, size_s in zip(direct, sizes_s, strict=True)]
    direct_waits_s = [max(twin.latency_s - services_s[twin.request], 0) for twin in direct]

    def wait(row: Row) -> Wait:
        place = row.request
        fcfs_s = max(direct_waits_s[_peers(place, loop)]) + services_s[place]
        bound_s = MAX_FCFS_MULTIPLE * fcfs_s + STRETCH * sizes_s[place]
        return Wait(max(row.latency_s - services_s[place], 0), bound_s)

    return Verdict(
        throughput_ratio=summarize(other).output_tokens_per_s / summarize(direct).output_tokens_per_s,
        latency_ratio=other_s / direct_s,
        worst=max((wait(row) for _, row in twins), key=lambda each: each.ratio),
        lost=dict(Counter(losses.values())),
        failed_directly=len(direct) - len(twins),
    )


def _loss(twin: Row, row: Row) -> str | None:
    return row.error or ("a shorter answer" if row.output_tokens < twin.output_tokens else None)


def _decode_s(row: Row) -> float:
    return 0.0 if row.ttft_s is None else row.latency_s - row.ttft_s


def _peers(place: int, loop: OpenLoop | ClosedLoop) -> slice:
    if isinstance(loop, ClosedLoop):
        first = place - place % loop.clients
        return slice(first, first + loop.clients)
    times_s = loop.arrivals_s
    return slice(
        bisect.bisect_left(times_s, times_s[place] - _SIMULTANEOUS_S),
        bisect.bisect_right(times_s, times_s[place] + _SIMULTANEOUS_S),
    )
