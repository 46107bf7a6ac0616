"""Finds when each waiting job would have started under first come, first served, which bounds its wait.

That is when as much work has started as arrived before it. So the answer needs no model of the backends,
and it is right however fast they are, and however many.
"""

from collections import OrderedDict
from collections.abc import Iterator

from policies.job import Job

_ROUNDING = 1e-6


class Turns:
    """For one class of one model queue. Work may be in any one unit."""

    __slots__ = ("_arrived_work", "_gone_work", "_line", "_spare_work", "_waiting")

    def __init__(self) -> None:
        # By count of arrivals: the job, its work, and the work of all before it.
        self._waiting: dict[int, tuple[Job, float, float]] = {}
        self._line: OrderedDict[int, float] = OrderedDict()  # whose turn is to come, even if they have run
        self._spare_work = 0.0  # what has started, less the work of those whose turn has come
        self._arrived_work = self._gone_work = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: Job, work: float) -> None:
        self._waiting[job.state.order[1]] = job, work, self._arrived_work
        self._arrived_work += work
        self._line[job.state.order[1]] = work

    def work_ahead(self, job: Job) -> float:
        """That has yet to start before its turn comes."""
        return max(self._waiting[job.state.order[1]][2] - self._gone_work, 0.0)

    def cancel(self, job: Job) -> None:
        _, work, _ = self._waiting.pop(job.state.order[1])
        self._gone_work += work
        if self._line.pop(job.state.order[1], None) is None:
            self._spare_work += work

    def start(self, job: Job) -> Iterator[Job]:
        """Gives the jobs that still wait, though their turn has now come."""
        _, started_work, _ = self._waiting.pop(job.state.order[1])
        self._gone_work += started_work
        while self._line and self._spare_work >= -_ROUNDING:
            number, work = self._line.popitem(last=False)
            self._spare_work -= work
            if passed := self._waiting.get(number):
                yield passed[0]
        self._spare_work += started_work
