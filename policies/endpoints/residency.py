"""Which models a backend has loaded, and whose turn it is when they cannot all be.

As in the engine itself, models load one at a time, and a loaded model keeps its turn while it has work. A
higher class takes the turn at once, and anyone else once it has lasted long enough to be worth a swap.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from policies.bounded import Recent
from policies.endpoints.fits import Fits
from policies.endpoints.habits import Habit
from policies.endpoints.slots import Slots
from policies.estimates.cost_model import CostModels
from policies.job import Job
from policies.ordering import Policy
from policies.queue_key import QueueKey

_TURN_SWAPS = 50  # so the swaps that the engine would not have made take a fiftieth of its time


@dataclass(slots=True)
class PickContext:
    """What a decision between model queues needs to know."""

    policy: Policy
    costs: CostModels
    passed_over_since_s: Callable[[QueueKey], float]
    has_earned: Callable[[Job], bool]  # a start on its class's floor
    firsts: Mapping[QueueKey, Job]  # the next job of each model queue on the shortlist
    now_s: float
    turns: dict[tuple["Residency", Job], dict[QueueKey, float]] = field(default_factory=dict)  # a cache

    def takes_turn_at_once(self, challenger: Job, defender: Job) -> bool:
        """A floor ends nobody's turn early. It is saved up, and spent on a turn that is worth its loads."""
        return self.policy.outranks(challenger, defender) and (
            challenger.state.goes_next or not self.has_earned(defender)
        )


class Residency:
    def __init__(self, slots: Slots) -> None:
        self.loading: QueueKey | None = None  # a model queue that we have started, and not since seen loaded
        self.loaders: set[Job] = set()  # the running jobs that caused a load
        self.loaded: dict[QueueKey, float] = {}  # model queues, and since when
        self._slots = slots
        self._loader: Job | None = None  # of `loading`
        self._load_failed = False
        self._displaced: frozenset[QueueKey] = frozenset()  # what was loaded when `loading` began
        self._fits = Fits()
        self._habits: Recent[QueueKey, Habit] = Recent()

    def is_ready(self, queue_key: QueueKey) -> bool:
        """No load is needed or under way. A model that is not installed is refused by the backend at once."""
        return (queue_key in self.loaded and self.loading is None) or not self._is_installed(queue_key)

    def is_cold(self, queue_key: QueueKey) -> bool:
        return queue_key not in self.loaded and self._is_installed(queue_key)

    def rivals(self, queue_key: QueueKey) -> list[QueueKey]:
        """The loaded model queues that have to make way for this one. The engine evicts idle ones first."""
        return self._left_out(
            queue_key, sorted(self.loaded, key=lambda each: each not in self._slots.running)
        )

    def may_be_pushed_out(self) -> bool:
        """Whether another queue's running job could evict the loading model as soon as that has answered."""
        return self.loading is not None and not self._fit({self.loading, *self._busy()})

    def observe(self, resident: frozenset[str], now_s: float) -> None:
        """The backend has these models in memory."""
        busy, loading = self._slots.running, self.loading
        self.loaded = {key: at_s for key, at_s in self.loaded.items() if key.model in resident or key in busy}
        if loading is not None:
            if loading.model not in resident and loading in busy:
                return
            if loading.model in resident:
                self.loaded[loading] = now_s
                if any(other.model not in resident for other in self._displaced):
                    self._fits.overflowed(self._displaced | {loading})
            self.loading = None
        for model in resident - {each.model for each in self.loaded}:
            self.loaded[QueueKey(model)] = now_s
        staying = frozenset(queue_key for queue_key in self.loaded if queue_key.model in resident)
        self._fits.held(staying)
        # A model was evicted, yet has a job. That waits in the backend, and is about to bring it back.
        if gone := next((queue_key for queue_key in self.loaded if queue_key not in staying), None):
            self._expect_load(gone, staying, None)

    def arrived(self, job: Job, load_s: float) -> None:
        if habit := self._habits.get(job.queue_key):
            habit.arrived(job, load_s)

    def started(self, job: Job, now_s: float) -> None:
        if not self.is_cold(job.queue_key):
            return
        others = {key: at_s for key, at_s in self.loaded.items() if key.model != job.queue_key.model}
        self._expect_load(job.queue_key, others, job)
        self.loaders.add(job)
        self.loaded = others | {job.queue_key: now_s}

    def ended(self, job: Job, now_s: float, *, answered: bool) -> None:
        self._load_failed |= job is self._loader and not answered
        self.loaders.discard(job)
        if job.queue_key in self.loaded and job.queue_key not in self._slots.running:
            self._habits[job.queue_key] = habit = self._habits.get(job.queue_key) or Habit(job)
            habit.last_job, habit.idle_since_s = job, now_s

    def ready_at_s(self, job: Job, context: PickContext) -> float:
        """When the job's model queue may start: by now, at a later time, or never until something changes."""
        queue_key, loading, now_s = job.queue_key, self.loading, context.now_s
        if not self._is_installed(queue_key):
            return now_s
        if queue_key not in self.loaded:
            if loading is not None:
                return math.inf
            turns = self._turns(job, context)
            return (
                math.inf
                if any(each in self._slots.running for each in turns)
                else max([now_s, *turns.values()])
            )
        if loading not in (None, queue_key) and not self._fit({queue_key, loading, *self._busy()}):
            return math.inf  # it may be on its way out, and a request now would bring it back
        for challenger in context.firsts.values():
            if self._must_yield(queue_key, challenger, context):
                return math.inf
        return now_s

    def _must_yield(self, holder: QueueKey, challenger: Job, context: PickContext) -> bool:
        other = challenger.queue_key
        if other == holder or not self._is_installed(other):
            return False
        if holder == self.loading and self._load_failed:
            return True  # or, tried again and again, it would keep the others out for ever
        if other in self.loaded:
            return False
        turns = self._turns(challenger, context)
        return holder in turns and max(turns.values()) <= context.now_s

    def _turns(self, challenger: Job, context: PickContext) -> dict[QueueKey, float]:
        """The model queues that must make way for the challenger, and when the turn of each ends."""
        if (turns := context.turns.get((self, challenger))) is None:
            ends_s = {each: self._turn_ends_s(each, challenger, context) for each in self.loaded}
            holders = sorted(ends_s, key=lambda each: (-ends_s[each], each not in self._slots.running))
            turns = {each: ends_s[each] for each in self._left_out(challenger.queue_key, holders)}
            context.turns[self, challenger] = turns
        return turns

    def _turn_ends_s(self, holder: QueueKey, challenger: Job, context: PickContext) -> float:
        policy, defender, now_s = context.policy, context.firsts.get(holder), context.now_s
        if not policy.keeps_warm:
            return math.inf if defender and defender.state.order < challenger.state.order else now_s
        cost, since_s = context.costs.of(holder), context.passed_over_since_s(challenger.queue_key)
        load_s = max(cost.load_s, context.costs.of(challenger.queue_key).load_s)
        drain_s = cost.typical_s * (1 - 1 / self._slots.limit(holder))  # while its slots empty one by one
        turn_s = min(_TURN_SWAPS * (load_s + drain_s), policy.config.max_warm_wait_s)
        ends_s = max(max(since_s, self.loaded[holder]) + turn_s, now_s)
        if defender := defender or next(iter(self._slots.running.get(holder, ())), None):
            return now_s if context.takes_turn_at_once(challenger, defender) else ends_s
        # An agent's next step comes moments after its last. Waiting for it is cheaper than two loads.
        habit = self._habits.get(holder)
        if habit is None or context.takes_turn_at_once(challenger, habit.last_job):
            return now_s
        # The engine would have swapped by now, so this is time that we make the challenger wait.
        patience_s = 2 * (2 * load_s + challenger.size_s) + policy.config.stretch * challenger.size_s
        return max(min(ends_s, habit.expected_until_s(load_s), since_s + patience_s), now_s)

    def _left_out(self, queue_key: QueueKey, holders: Iterable[QueueKey]) -> list[QueueKey]:
        """The holders that do not fit beside the model queue, if the first have the best claim to stay."""
        staying, left_out = {queue_key}, []
        for holder in holders:
            if self._fit(staying | {holder}) is False:
                left_out.append(holder)
            else:
                staying.add(holder)
        return left_out

    def _expect_load(self, queue_key: QueueKey, displaced: Iterable[QueueKey], loader: Job | None) -> None:
        self.loading, self._displaced = queue_key, frozenset(displaced)
        self._loader, self._load_failed = loader, False

    def _busy(self) -> Iterable[QueueKey]:
        return filter(self._is_installed, self._slots.running)

    def _fit(self, models: set[QueueKey] | frozenset[QueueKey]) -> bool | None:
        return len(models) < 2 if self._slots.capacity.one_model_at_a_time else self._fits.expect(models)

    def _is_installed(self, queue_key: QueueKey) -> bool:
        return queue_key.model in self._slots.capacity.installed
