"""Which models a backend has loaded, and whose turn it is when they cannot all be.

Few engines say in advance which models fit together, so each pair is tried once and the result remembered.
Two variants of one model never fit. A loaded model keeps its turn while it has work, until a higher class
or a model queue that has waited `max_warm_wait_s` takes it.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from policies.bounded import Recent
from policies.estimates.cost_model import CostModels
from policies.job import Job
from policies.ordering import Policy
from policies.queue_key import QueueKey


@dataclass(slots=True)
class PickContext:
    """What a decision between model queues needs to know."""

    policy: Policy
    costs: CostModels
    passed_over_since_s: Callable[[QueueKey], float]
    firsts: Mapping[QueueKey, Job]  # the next job of each model queue that has one able to run
    now_s: float


@dataclass(slots=True)
class _Habit:
    """How soon a model queue's clients come back after it falls idle."""

    idle_since_s: float
    last_job: Job
    idle: bool = True
    gap_s: float = math.inf


class Residency:
    def __init__(self) -> None:
        self.loading: QueueKey | None = None  # a model queue that we have started, and not yet seen loaded
        self.loaders: set[Job] = set()  # the running jobs that caused a load
        self.one_at_a_time = False
        self._installed: Container[str] = ()
        self.loaded: dict[QueueKey, float] = {}  # model queues, and since when
        self._displaced: list[QueueKey] = []  # what was loaded when `loading` began
        self._fits: Recent[frozenset[QueueKey], bool] = Recent()
        self._habits: Recent[QueueKey, _Habit] = Recent()

    def is_ready(self, queue_key: QueueKey) -> bool:
        """No load is needed or under way. A model that is not installed is refused by the backend at once."""
        return (queue_key in self.loaded and self.loading is None) or queue_key.model not in self._installed

    def rivals(self, queue_key: QueueKey) -> list[QueueKey]:
        """The loaded model queues that are known to have to make way for this one."""
        return [other for other in self.loaded if other != queue_key and self._fit(queue_key, other) is False]

    def may_be_pushed_out(self, busy: Iterable[QueueKey]) -> bool:
        """Whether another queue's running job could evict the loading model as soon as that has answered."""
        loading = self.loading
        return loading is not None and any(each != loading and not self._fit(each, loading) for each in busy)

    def observe(
        self, installed: Container[str], resident: frozenset[str], busy: Container[QueueKey], now_s: float
    ) -> None:
        """The backend has these models in memory. `busy` holds the model queues with a running job."""
        self._installed = installed
        if (loading := self.loading) is not None:
            arrived = loading.model in resident
            if not arrived and loading in busy:
                return
            for other in self._displaced:
                if arrived:
                    self._fits[frozenset((loading, other))] = other.model in resident
                elif self._fit(loading, other):  # it never loaded, or was pushed out before we looked
                    del self._fits[frozenset((loading, other))]
            self.loading, self.loaded[loading] = None, now_s
        self.loaded = {key: at_s for key, at_s in self.loaded.items() if key.model in resident or key in busy}
        for model in resident - {each.model for each in self.loaded}:
            self.loaded[QueueKey(model)] = now_s
        self._settle_clashes(resident)

    def arrived(self, job: Job) -> None:
        if (habit := self._habits.get(job.queue_key)) and habit.idle:
            habit.idle, habit.gap_s = False, job.arrival_s - habit.idle_since_s

    def started(self, job: Job, now_s: float) -> None:
        if job.queue_key in self.loaded or job.queue_key.model not in self._installed:
            return
        others = {key: at_s for key, at_s in self.loaded.items() if key.model != job.queue_key.model}
        self.loading, self._displaced = job.queue_key, list(others)
        self.loaders.add(job)
        self.loaded = others | {job.queue_key: now_s}

    def ended(self, job: Job, now_s: float, *, queue_idle: bool) -> None:
        self.loaders.discard(job)
        if queue_idle and job.queue_key in self.loaded:
            before = self._habits.get(job.queue_key)
            self._habits[job.queue_key] = _Habit(now_s, job, gap_s=before.gap_s if before else math.inf)

    def ready_at_s(self, job: Job, busy: Container[QueueKey], context: PickContext) -> float:
        """When the job's model queue may start: by now, at a later time, or never until something changes."""
        queue_key = job.queue_key
        if queue_key.model not in self._installed:
            return context.now_s
        if queue_key not in self.loaded:
            rivals = self.rivals(queue_key)
            if self.loading is not None or any(rival in busy for rival in rivals):
                return math.inf
            return max((self._turn_at_s(job, rival, context) for rival in rivals), default=context.now_s)
        if self.loading is not None and self.loading != queue_key and not self._fit(queue_key, self.loading):
            return math.inf  # it may be on its way out, and a request now would bring it back
        for other, challenger in context.firsts.items():
            if (
                self._keeps_out(queue_key, other)
                and self._turn_at_s(challenger, queue_key, context) <= context.now_s
            ):
                return math.inf
        return context.now_s

    def _settle_clashes(self, resident: frozenset[str]) -> None:
        """A queue was evicted, yet has a job. Only one of a pair may stay, or they would swap for ever."""
        staying = [queue_key for queue_key in self.loaded if queue_key.model in resident]
        for gone in [queue_key for queue_key in self.loaded if queue_key not in staying]:
            for other in staying:
                if fits := self._fit(gone, other):  # they once did, so they are tried again
                    del self._fits[frozenset((gone, other))]
                    self.loaded.pop(gone, None)
                elif fits is False:  # that job waits in the backend, and is about to bring its model back
                    self.loaded.pop(other, None)

    def _keeps_out(self, holder: QueueKey, other: QueueKey) -> bool:
        """A load that keeps failing never ends while its queue has work, so it must give up its turn too."""
        if holder == self.loading and other != holder and other.model in self._installed:
            return other not in self.loaded or not self._fit(other, holder)
        return other not in self.loaded and self._fit(other, holder) is False

    def _turn_at_s(self, challenger: Job, holder: QueueKey, context: PickContext) -> float:
        """When the challenger takes the turn from a loaded model queue."""
        policy, defender = context.policy, context.firsts.get(holder)
        if not policy.keeps_warm:
            return math.inf if defender and defender.state.order < challenger.state.order else context.now_s
        waiting_since_s = max(context.passed_over_since_s(challenger.queue_key), self.loaded[holder])
        overdue_at_s = waiting_since_s + policy.config.max_warm_wait_s
        if defender:
            return context.now_s if policy.outranks(challenger, defender) else overdue_at_s
        # An agent's next step comes moments after its last. Waiting for it is cheaper than two loads.
        habit, load_s = self._habits.get(holder), context.costs.of(holder).load_s
        if habit and habit.idle and habit.gap_s < load_s and not policy.outranks(challenger, habit.last_job):
            return min(overdue_at_s, habit.idle_since_s + load_s)
        return context.now_s

    def _fit(self, queue_key: QueueKey, other: QueueKey) -> bool | None:
        """None if the two have never been tried together."""
        if self.one_at_a_time or queue_key.model == other.model:
            return False
        return self._fits.get(frozenset((queue_key, other)))
