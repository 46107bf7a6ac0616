"""Every reason to turn a job away, and the words for it. The scheduler carries the refusals out."""

import math
from collections.abc import Iterable

from policies.admission.quotas import Occupancy, TenantLimits
from policies.decisions import Refuse
from policies.endpoints import wait_estimator
from policies.endpoints.pool import Pool
from policies.estimates.cost_model import CostModels
from policies.heap import Heap
from policies.job import Job, Outcome
from policies.ordering import Policy

_ROUNDING_S = 1e-6


class AdmissionController:
    """Knows who is waiting, and until when they may. A new policy gets a new controller."""

    def __init__(self, policy: Policy, tenants: TenantLimits, pool: Pool, costs: CostModels) -> None:
        self._policy, self._tenants, self._pool, self._costs = policy, tenants, pool, costs
        self._occupancy = Occupancy(policy.config)
        self.waiting: Heap[float, Job] = Heap()  # by expiry

    @property
    def next_expiry_s(self) -> float:
        first = self.waiting.first()
        return first[0] if first else math.inf

    def count_of(self, tenant: str) -> int:
        return self._occupancy.count(tenant)

    def add(self, job: Job) -> None:
        self._occupancy.add(job)
        self.waiting.push(job, min(self._longest_wait_ends_s(job), self._latest_start_s(job)))

    def remove(self, job: Job) -> None:
        self._occupancy.remove(job)
        self.waiting.discard(job)

    def over_rate(self, newcomer: Job, now_s: float) -> Refuse | None:
        if (
            not newcomer.quota.has_rates
            or (wait_s := self._tenants.rate_wait_s(newcomer, now_s)) <= _ROUNDING_S
        ):
            return None
        return Refuse(newcomer, Outcome.RATE_LIMITED, "this tenant is over its rate limit", wait_s)

    def no_room(self, newcomer: Job) -> Refuse | None:
        """Who must go if the newcomer is to wait: itself, or a flooder. Ask before adding it."""
        if self._occupancy.over_share(newcomer):
            return self._no(newcomer, Outcome.QUEUE_FULL, "this tenant's share of the queue is full")
        if len(self.waiting) < (limit := self._policy.config.max_requests):
            return None
        if victim := self._occupancy.victim_for(newcomer):
            return self._no(victim, Outcome.QUEUE_FULL, "the queue is full, and this tenant holds most of it")
        return self._no(newcomer, Outcome.QUEUE_FULL, f"the queue is full ({limit} waiting)")

    def hopeless(self, job: Job, ahead: Iterable[Job], now_s: float) -> Refuse | None:
        if job.deadline_s is None or not self._policy.refuses_early:
            return None
        wait_s = wait_estimator.wait_behind_s(job, ahead, self._pool, self._costs, now_s)
        if now_s + wait_s <= self._latest_start_s(job):
            return None
        reason = f"the deadline cannot be met: the wait is about {wait_s:.1f} s"
        return self._no(job, Outcome.DEADLINE_MISSED, reason)

    def expired(self, now_s: float) -> Refuse | None:
        """The first job whose time is up."""
        first = self.waiting.first()
        if first is None or first[0] > now_s:
            return None
        expiry_s, job = first
        if expiry_s < self._longest_wait_ends_s(job):
            return self._no(job, Outcome.DEADLINE_MISSED, "no slot came free in time to meet the deadline")
        return self._no(job, Outcome.WAITED_TOO_LONG, f"no slot came free within {self._max_wait_s(job):g} s")

    def _longest_wait_ends_s(self, job: Job) -> float:
        return job.arrival_s + job.state.served_s + job.state.paused_s + self._max_wait_s(job)

    def _max_wait_s(self, job: Job) -> float:
        return self._policy.config.classes[job.service_class].max_wait_s

    def _latest_start_s(self, job: Job) -> float:
        if job.deadline_s is None:
            return math.inf
        if not self._policy.refuses_early:
            return job.deadline_s
        # Only what would be late even with an unusually short answer is beyond hope.
        tokens = job.prompt_tokens - job.cached_tokens, job.length.low * job.answers
        return job.deadline_s - self._costs.of(job.queue_key).seconds(*tokens)

    def _no(self, job: Job, outcome: Outcome, reason: str) -> Refuse:
        return Refuse(job, outcome, reason, retry_after_s=self._costs.of(job.queue_key).typical_s)
