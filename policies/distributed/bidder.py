"""Turns the jobs that lack only a lease into bids, which can be compared with other replicas' bids."""

from collections.abc import Iterator
from itertools import takewhile

from policies import precedence
from policies.distributed.leases import Account, Bid, counted_tenant, slot_group
from policies.distributed.shared_floors import SharedFloors
from policies.job import Job
from policies.offer import EVERY_SLOT
from policies.ordering import Policy
from policies.queue_key import QueueKey
from policies.queueing.queues import Queues
from policies.routing.prefill_decode import PrefillDecodeRouter
from policies.routing.router import Route

_MAX_BIDS = 64
_LEAST_RANK, _FARTHEST_KEY = precedence.ON_FLOOR - 1, 1e15  # JSON has no infinity


def account_of(job: Job, policy: Policy) -> Account | None:
    return Account(job.queue_key, job.service_class, job.tenant) if policy.shares_by_tenant else None


class Bidder:
    """`floors` is None unless the replicas keep the classes' floors together."""

    def __init__(self, queues: Queues, router: PrefillDecodeRouter, floors: SharedFloors | None) -> None:
        self._queues, self._router, self._floors = queues, router, floors

    def bids(self, clock_offset_s: float, now_s: float) -> list[Bid]:
        bids = filter(None, (self._bid(*each, clock_offset_s, now_s) for each in self._candidates(now_s)))
        return sorted(bids, key=lambda bid: (not bid.on_floor, bid.rank, bid.key))[:_MAX_BIDS]

    def has_earned(self, job: Job) -> bool:
        floor = self._queues.policy.config.classes[job.service_class].floor
        return self._floors is not None and not job.state.promoted and self._floors.has_earned(job, floor)

    def _candidates(self, now_s: float) -> Iterator[tuple[str, Job, Route]]:
        for name in self._queues.shortlist():
            for job, route in self._heads(name, now_s):
                yield f"{name}\n{job.service_class if self._bids_for_class(job) else ''}", job, route
            for number, job in self._queues.blocked_firsts(name).items():
                yield f"{name}\n{number}", job, self._router.route(job, {}, EVERY_SLOT, now_s)

    def _heads(self, queue_key: QueueKey, now_s: float) -> Iterator[tuple[Job, Route]]:
        """Under floors each class bids, or the one in front would hide another's turn or precedence."""
        while True:
            firsts = self._queues.class_firsts(queue_key)[: None if self._floors else 1]
            firsts.sort(key=lambda job: precedence.rank(job, by_class=False, on_floor=self.has_earned(job)))
            heads = [(job, self._router.route(job, {}, EVERY_SLOT, now_s)) for job in firsts]
            if all(route.blocked_on is None for _, route in heads):
                return takewhile(lambda head: head[1].endpoints, heads)
            # Without a lease, routing never gets as far as finding that it must wait for a worker.
            for job, route in heads:
                if route.blocked_on is not None:
                    self._queues.set_aside(job, route.blocked_on, route.look_at_s, now_s)

    def _bid(self, name: str, job: Job, route: Route, clock_offset_s: float, now_s: float) -> Bid | None:
        if route.prefill_worker:  # it names only the best backend to answer, which others may have filled
            route = self._router.router.route(job, {}, EVERY_SLOT, now_s, receives=True)
        if not route.endpoints:
            return None
        policy, model_queue = self._queues.policy, self._queues.model_queues[job.queue_key]
        return Bid(
            name,
            job.queue_key,
            job.service_class,
            max(policy.rank(job), _LEAST_RANK),
            self.has_earned(job),
            (model_queue.count_like(job) if self._bids_for_class(job) else len(model_queue)) > 1,
            None if job.state.promoted else account_of(job, policy),
            min(max(policy.shared_key(job, clock_offset_s), -_FARTHEST_KEY), _FARTHEST_KEY),
            counted_tenant(job),
            job.quota.max_running,
            [(slot_group(each, job.queue_key), each.slots.limit(job.queue_key)) for each in route.endpoints],
            self._floors.waited_s(job) if self._floors else 0.0,
        )

    def _bids_for_class(self, job: Job) -> bool:
        return self._floors is not None and not job.state.promoted
