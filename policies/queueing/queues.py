"""Everything that waits: the queues, admission's account of them, and who is too late to meet a target."""

import itertools
import math
from collections.abc import Iterator

from policies.admission.controller import AdmissionController
from policies.admission.quotas import TenantLimits
from policies.classes import ClassOrder
from policies.endpoints import wait_estimator
from policies.endpoints.pool import Pool
from policies.estimates.cost_model import CostModels
from policies.heap import Heap
from policies.job import Job, Phase, ServiceClass, WaitReason
from policies.ordering import Policy
from policies.queue_key import QueueKey
from policies.queueing.blocked_queue import Awaited, BetterBackend
from policies.queueing.model_queue import ModelQueue

_MAX_QUEUES_SHOWN = 40
_LONGEST_YIELD_S = 1e6  # finite, so that late jobs keep their order


class Queues:
    """A new policy gets new queues."""

    def __init__(self, policy: Policy, tenants: TenantLimits, pool: Pool, costs: CostModels) -> None:
        self.model_queues: dict[QueueKey, ModelQueue] = {}
        self.admission = AdmissionController(policy, tenants, pool, costs)
        self.policy, self.tenants, self.pool, self.costs = policy, tenants, pool, costs
        self._class_order = policy.class_order
        self._late_at: Heap[float, Job] = Heap()
        self._patience_ends: Heap[float, Job] = Heap()

    def add(self, job: Job, now_s: float) -> None:
        job.state.phase = Phase.WAITING
        if job.queue_key not in self.model_queues:
            class_order = self._class_order(self.policy.config)
            self.model_queues[job.queue_key] = ModelQueue(self.policy, class_order, now_s)
        self.model_queues[job.queue_key].add(job)
        self.admission.add(job)
        if (late_at_s := self._late_at_s(job)) < math.inf:
            self._late_at.push(job, late_at_s)

    def remove(self, job: Job) -> None:
        self.admission.remove(job)
        self._patience_ends.discard(job)
        self._late_at.discard(job)
        self.model_queues[job.queue_key].remove(job)
        if not self.model_queues[job.queue_key]:
            del self.model_queues[job.queue_key]

    def promote(self, job: Job) -> None:
        model_queue = self.model_queues[job.queue_key]
        self._patience_ends.discard(job)
        self._late_at.discard(job)
        model_queue.remove(job)
        job.state.promoted, job.state.order = True, (-math.inf, job.state.order[1])
        model_queue.add(job)

    def first(self, name: QueueKey) -> Job | None:
        queue = self.model_queues.get(name)
        return queue.first(self.tenants.at_limit, self.costs.of(name).typical_s) if queue else None

    def passed_over_since_s(self, name: QueueKey) -> float:
        return self.model_queues[name].passed_over_since_s

    def blocked_firsts(self, name: QueueKey) -> dict[int, Job]:
        """The first of each blocked queue, by its number, if its tenant can run."""
        firsts = enumerate(self.model_queues[name].blocked.firsts())
        return {number: job for number, job in firsts if job.tenant not in self.tenants.at_limit}

    def reopen(self, tenant: str) -> None:
        """The tenant is no longer at its limit."""
        for model_queue in self.model_queues.values():
            model_queue.reopen(tenant)

    def class_firsts(self, name: QueueKey) -> list[Job]:
        return self.model_queues[name].firsts(self.tenants.at_limit, self.costs.of(name).typical_s)

    def order_classes_by(self, kind: type[ClassOrder]) -> None:
        self._class_order = kind
        for model_queue in self.model_queues.values():
            model_queue.class_order = kind(self.policy.config)

    def firsts(self, only_for: tuple[QueueKey, ServiceClass] | None = None) -> dict[QueueKey, Job]:
        """By model queue. `only_for` leaves out all but one model queue and class."""
        if only_for:
            name, service_class = only_for
            jobs = self.class_firsts(name) if name in self.model_queues else []
            first = next((job for job in jobs if job.service_class is service_class), None)
            return {name: first} if first else {}
        return {name: first for name in self.model_queues if (first := self.first(name))}

    def ranked(self, now_s: float, limit: int | None) -> Iterator[tuple[Job, int, float]]:
        """As `SchedulerView.waiting`, without the paused jobs."""
        names = list(itertools.islice(self.model_queues, None if limit is None else _MAX_QUEUES_SHOWN))
        if limit is not None:
            # A short model queue leaves its share to the rest.
            names.sort(key=lambda name: len(self.model_queues[name]))
        for index, name in enumerate(names):
            if (model_queue := self.model_queues.get(name)) is None:
                continue
            count = len(model_queue)
            if limit is not None:
                count = min(count, limit // (len(names) - index))
                limit -= count
            in_order = model_queue.in_order(self.costs.of(name).typical_s, count, self.tenants.at_limit)
            waits = wait_estimator.expected_waits(name, in_order, self.pool, self.costs, now_s)
            for position, (job, wait_s) in enumerate(waits, 1):
                yield job, position, wait_s

    def set_aside(self, job: Job, awaited: Awaited, until_s: float) -> None:
        if isinstance(awaited, BetterBackend):
            job.state.wait_reasons |= WaitReason.BETTER_BACKEND
            job.state.set_aside_until_s = min(job.state.set_aside_until_s, until_s)
            self._patience_ends.push(job, job.state.set_aside_until_s)
        else:
            job.state.wait_reasons |= WaitReason.OWN_BACKEND
        self.model_queues[job.queue_key].set_aside(job, awaited)

    def recall_impatient(self, now_s: float) -> float:
        """Returns to their queues the jobs that will wait no longer for a better backend. Says when next."""
        while (first := self._patience_ends.first()) and first[0] <= now_s:
            self._patience_ends.discard(job := first[1])
            self.model_queues[job.queue_key].refile(job, job.state.order)
        return first[0] if first else math.inf

    def demote_late(self, now_s: float) -> None:
        """Serving a request that has missed its target first would make the next one miss it too."""
        while (first := self._late_at.first()) and first[0] <= now_s:
            job = first[1]
            self._late_at.discard(job)
            max_wait_s = self.policy.config.classes[job.service_class].max_wait_s
            key, arrival = job.state.order
            job.state.late = True
            self.model_queues[job.queue_key].refile(job, (key + min(max_wait_s, _LONGEST_YIELD_S), arrival))

    def _late_at_s(self, job: Job) -> float:
        """With a few slots most waits are longer than any target, and yielding would only undo the aging."""
        if not self.policy.yields_when_late or job.state.started_s is not None or job.state.promoted:
            return math.inf
        batches = [endpoint.batch for endpoint in self.pool.serving(job.queue_key) if endpoint.batch]
        if not batches:
            return math.inf
        uncached_tokens = job.prompt_tokens - job.cached_tokens
        needed_s = min(
            each.prefills.window_s + uncached_tokens * each.prefills.s_per_token for each in batches
        )
        target_s = self.policy.config.classes[job.service_class].ttft_s
        return job.arrival_s + target_s - needed_s * 1.5
