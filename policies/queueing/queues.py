"""Everything that waits: the queues, admission's account of them, and who is too late to meet a target."""

import itertools
import math
from collections.abc import Hashable, Iterator

from policies.admission.controller import AdmissionController
from policies.admission.quotas import TenantLimits
from policies.endpoints.pool import Pool
from policies.estimates import wait_estimator
from policies.estimates.cost_model import CostModels
from policies.heap import Heap
from policies.job import Job, Phase, ServiceClass, WaitReason
from policies.ordering import Policy
from policies.queue_key import QueueKey
from policies.queueing.classes import ClassOrder
from policies.queueing.model_queue import ModelQueue
from policies.routing.prefill_decode import PrefillDecodeRouter

_MAX_QUEUES_SHOWN = 40
_LONGEST_YIELD_S = 1e6  # finite, so that late jobs keep their order


class Queues:
    """A new policy gets new queues."""

    def __init__(self, policy: Policy, tenants: TenantLimits, pool: Pool, costs: CostModels) -> None:
        self.model_queues: dict[QueueKey, ModelQueue] = {}
        self.only: tuple[QueueKey, ServiceClass] | None = (
            None  # the one model queue and class that may start, for now
        )
        self.admission = AdmissionController(policy, tenants, pool, costs)
        self._policy, self._tenants, self._pool, self._costs = policy, tenants, pool, costs
        self._class_order = policy.class_order
        self._late_at: Heap[float, Job] = Heap()
        self._patience_ends: Heap[float, Job] = Heap()

    def add(self, job: Job, now_s: float) -> None:
        job.phase = Phase.WAITING
        if job.queue_key not in self.model_queues:
            self.model_queues[job.queue_key] = ModelQueue(
                self._policy, self._class_order(self._policy.config), now_s
            )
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
        job.promoted, job.order = True, (-math.inf, job.order[1])
        model_queue.add(job)

    def first(self, name: QueueKey) -> Job | None:
        if (model_queue := self.model_queues.get(name)) is None:
            return None
        if self.only:
            return next(
                (job for job in self.class_firsts(name) if (name, job.service_class) == self.only), None
            )
        return model_queue.first(self._tenants.at_limit, self._costs.of(name).typical_s)

    def class_firsts(self, name: QueueKey) -> list[Job]:
        return self.model_queues[name].firsts(self._tenants.at_limit, self._costs.of(name).typical_s)

    def order_classes_by(self, kind: type[ClassOrder]) -> None:
        self._class_order = kind
        for model_queue in self.model_queues.values():
            model_queue.class_order = kind(self._policy.config)

    def firsts(self) -> dict[QueueKey, Job]:
        return {name: first for name in self.model_queues if (first := self.first(name))}

    def ranked(self, now_s: float, limit: int | None) -> Iterator[tuple[Job, int, float]]:
        """As `Scheduler.waiting`, without the paused jobs."""
        names = list(itertools.islice(self.model_queues, None if limit is None else _MAX_QUEUES_SHOWN))
        if limit is not None:
            names.sort(
                key=lambda name: len(self.model_queues[name])
            )  # a short model queue leaves its share to the rest
        for index, name in enumerate(names):
            if (model_queue := self.model_queues.get(name)) is None:
                continue
            count = len(model_queue)
            if limit is not None:
                count = min(count, limit // (len(names) - index))
                limit -= count
            in_order = model_queue.in_order(self._costs.of(name).typical_s, count, self._tenants.at_limit)
            waits = wait_estimator.expected_waits(name, in_order, self._pool, self._costs, now_s)
            for position, (job, wait_s) in enumerate(waits, 1):
                yield job, position, wait_s

    def set_aside(self, job: Job, awaited: Hashable, until_s: float) -> None:
        job.wait_reasons |= WaitReason.BETTER_BACKEND if isinstance(awaited, str) else WaitReason.OWN_BACKEND
        if isinstance(awaited, str):  # it would rather have this backend, but can do without
            job.set_aside_until_s = min(job.set_aside_until_s, until_s)
            self._patience_ends.push(job, job.set_aside_until_s)
        self.model_queues[job.queue_key].set_aside(job, awaited)

    def recall(self, pd_router: PrefillDecodeRouter, now_s: float) -> float:
        """Returns to their queues the jobs that were set aside and can now go. Says when to look again."""
        while (first := self._patience_ends.first()) and first[0] <= now_s:
            self._patience_ends.discard(job := first[1])
            self.model_queues[job.queue_key].refile(job, job.order)
        look_at_s = first[0] if first else math.inf
        for model_queue in self.model_queues.values():
            for job in model_queue.blocked.firsts():
                route = pd_router.route(job, model_queue.blocked.work_s, now_s)
                if route.endpoints:
                    model_queue.refile(job, job.order)
                look_at_s = min(look_at_s, route.look_at_s)
        return look_at_s

    def demote_late(self, now_s: float) -> None:
        """Serving a request that has missed its target first would make the next one miss it too."""
        while (first := self._late_at.first()) and first[0] <= now_s:
            job = first[1]
            self._late_at.discard(job)
            max_wait_s = self._policy.config.classes[job.service_class].max_wait_s
            job.late = True
            self.model_queues[job.queue_key].refile(
                job, (job.order[0] + min(max_wait_s, _LONGEST_YIELD_S), job.order[1])
            )

    def _late_at_s(self, job: Job) -> float:
        """With a few slots most waits are longer than any target, and yielding would only undo the aging."""
        if not self._policy.yields_when_late or job.started_s is not None or job.promoted:
            return math.inf
        batches = [endpoint.batch for endpoint in self._pool.serving(job.queue_key) if endpoint.batch]
        if not batches:
            return math.inf
        uncached_tokens = job.prompt_tokens - job.cached_tokens
        needed_s = min(
            each.prefills.window_s + uncached_tokens * each.prefills.s_per_token for each in batches
        )
        target_s = self._policy.config.classes[job.service_class].ttft_s
        return job.arrival_s + target_s - needed_s * 1.5
