"""The scheduler of one replica among several. It starts a job only on a lease, and bids for each.

A bid ranks a waiting job so that other replicas' bids can be compared with it: by class, then by its
tenant's debt, then by key. Debt follows the rule of `fairness`, over accounts that all replicas charge.
Nothing is paused, since a paused answer would have to hold a lease while another used it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from policies.decisions import Decision, Start
from policies.distributed.leases import Lease, Slots, counted_tenant
from policies.distributed.shared_floors import FloorNews, SharedFloors
from policies.job import Job, ServiceClass
from policies.ordering import Policy
from policies.queue_key import QueueKey
from policies.queueing.classes import Floors, Strict
from policies.queueing.model_queue import ModelQueue
from policies.routing.picker import Pick
from policies.routing.router import Route
from policies.scheduler import Scheduler

_PROMOTED_RANK = -2.0  # a class that has earned its floor has -1
_MAX_BIDS = 64
_FARTHEST_KEY = 1e15  # JSON has no infinity


class Account(NamedTuple):
    queue_key: QueueKey
    service_class: ServiceClass
    tenant: str


@dataclass(frozen=True, slots=True)
class Bid:
    name: str  # the same from one bid to the next, for the same place in line
    queue_key: QueueKey
    service_class: ServiceClass
    rank: float
    on_floor: bool  # lifts its whole class, so that tenants keep their order within that
    followed: bool  # another job waits behind it
    account: Account | None  # None under a policy that ignores tenants
    key: float  # on the shared clock
    tenant: str  # as in a `Lease`
    max_running: float
    options: list[tuple[Slots, int]]  # the best first, each with how many there are in all
    earned_s: float = field(compare=False)  # towards its floor. A change is not worth a call by itself


class SharedScheduler(Scheduler):
    _may_pause = False

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.charges: list[tuple[Account, float]] = []  # weighted seconds; the driver takes them away
        self.floor_news: list[FloorNews] = []  # likewise
        self._charged_s: dict[Job, float] = {}
        self._floors = SharedFloors()
        self._turn: Bid | None = None  # the one whose lease on its floor is being used
        self._on_floor: set[Job] = set()  # running jobs that passed a higher class
        self._leases = self.pool.leases
        self._leases.shared = True
        self._full_elsewhere: set[str] = set()

    def bids(self, clock_offset_s: float, now_s: float) -> list[Bid]:
        """For the jobs that lack only a lease. The offset turns our clock into the shared one."""
        required, self._leases.required = self._leases.required, False
        try:
            bids = (self._bid(*each, clock_offset_s, now_s) for each in self._candidates(now_s))
            return sorted(filter(None, bids), key=lambda bid: (not bid.on_floor, bid.rank, bid.key))[
                :_MAX_BIDS
            ]
        finally:
            self._leases.required = required

    def held_slots(self) -> dict[Slots, int]:
        held: dict[Slots, int] = {}
        for endpoint in self.pool.endpoints.values():
            for queue_key, jobs in endpoint.running.items():
                held[endpoint.slots_for(queue_key)] = held.get(endpoint.slots_for(queue_key), 0) + len(jobs)
        return held

    def held_by_tenant(self) -> dict[str, int]:
        return dict(self.tenants.counted)

    # Events

    def join(self, now_s: float) -> list[Decision]:
        self._leases.required, self._leases.divisor, self._leases.divisors = True, 1, {}
        self._start_afresh()
        return self._dispatch(now_s)

    def go_alone(self, replicas: int, by_backend: dict[str, int], now_s: float) -> list[Decision]:
        """`by_backend` counts the replicas of each backend that not all of them can reach."""
        was_joined = self._leases.required
        self._leases.required, self._leases.divisor, self._leases.divisors = False, replicas, by_backend
        if was_joined:
            self._start_afresh()  # nobody would keep our copies of the accounts up
        self.running_elsewhere({})
        return self.retry_tenants(now_s)

    def grant(self, lease: Lease, now_s: float, *, on_floor: Bid | None = None) -> list[Decision]:
        """A lease that finds no job at once is given up. One that a bid won `on_floor` is for its class."""
        self._leases.unused, self._turn = [lease], on_floor
        self._queues.only = (on_floor.queue_key, on_floor.service_class) if on_floor else None
        try:
            return self._dispatch(now_s)
        finally:
            self._leases.unused, self._turn, self._queues.only = [], None, None

    def tenants_are_full(self, tenants: Iterable[str], now_s: float) -> list[Decision]:
        """They are at their limits, over all replicas."""
        newly_full = set(tenants) - self.tenants.at_limit
        self._full_elsewhere |= newly_full
        self.tenants.at_limit |= newly_full
        return self._dispatch(now_s)

    def retry_tenants(self, now_s: float) -> list[Decision]:
        """Another replica may have ended a job of a tenant that was full."""
        while self._full_elsewhere:
            self.tenants.at_limit.discard(tenant := self._full_elsewhere.pop())
            for model_queue in self._model_queues.values():
                model_queue.reopen(tenant)
        return self._dispatch(now_s)

    def adopt_balance(self, account: Account, spent: float, level: float) -> None:
        """A replica bids for one tenant, so it must pick the one that the shared accounts would."""
        if self._leases.required and (model_queue := self._model_queues.get(account.queue_key)):
            model_queue.adopt_balance(account.service_class, account.tenant, spent, level)

    def forget_balances(self) -> None:
        """A debt that the shared accounts do not have would keep its tenant from ever bidding."""
        for model_queue in self._model_queues.values():
            model_queue.forget_balances()

    def running_elsewhere(self, counts: Mapping[str, int]) -> None:
        """By backend. An engine's limit is only raised while it is full, which no one replica makes it."""
        for name, endpoint in self.pool.endpoints.items():
            if endpoint.batch:
                endpoint.batch.elsewhere = counts.get(name, 0)

    def hear(self, news: FloorNews) -> None:
        floor = self.policy.config.classes[news.service_class].floor
        waiting = {
            name: model_queue.contenders()
            + [job.service_class for job in self._set_aside(model_queue).values()]
            for name, model_queue in self._model_queues.items()
            if name == news.queue_key or self._share_slots(name, news.queue_key)
        }
        self._floors.hear(news, floor, waiting)

    def forget_floors(self) -> None:
        """Nothing waits on any replica, which is when a single one's model queues end."""
        self._floors.forget()

    def _adopt(self, policy: Policy) -> None:
        super()._adopt(policy)
        self._order_classes()

    def _start_afresh(self) -> None:
        self.forget_balances()
        self.forget_floors()
        self._order_classes()

    def _order_classes(self) -> None:
        """A model queue's own floors would pay a class a second time."""
        self._shares_floors = self.pool.leases.required and issubclass(self.policy.class_order, Floors)
        self._queues.order_classes_by(Strict if self._shares_floors else self.policy.class_order)

    def _share_slots(self, queue_key: QueueKey, other: QueueKey) -> bool:
        endpoints = [endpoint for endpoint in self.pool.serving(queue_key) if not endpoint.capacity.per_model]
        return not set(endpoints).isdisjoint(self.pool.serving(other))

    # Bidding

    def _candidates(self, now_s: float) -> Iterator[tuple[str, Job, Route]]:
        for name, queue_key in self._model_queues.items():
            for job, route in self._heads(name, now_s):
                place = job.service_class if self._shares_floors and not job.promoted else ""
                yield f"{name}\n{place}", job, route
            for number, job in self._set_aside(queue_key).items():
                yield f"{name}\n{number}", job, self._pd_router.route(job, {}, now_s)

    def _set_aside(self, model_queue: ModelQueue) -> dict[int, Job]:
        """The first of each blocked queue, by its number, if its tenant can run."""
        firsts = enumerate(model_queue.blocked.firsts())
        return {number: job for number, job in firsts if job.tenant not in self.tenants.at_limit}

    def _heads(self, queue_key: QueueKey, now_s: float) -> Iterator[tuple[Job, Route]]:
        """Under floors each class bids, or the one in front would hide another's turn or precedence."""
        while True:
            firsts = self._queues.class_firsts(queue_key)[: None if self._shares_floors else 1]
            firsts.sort(key=lambda job: not (job.promoted or self._has_earned(job)))
            heads = [(job, self._pd_router.route(job, {}, now_s)) for job in firsts]
            if all(route.blocked_on is None for _, route in heads):
                return takewhile(lambda head: head[1].endpoints, heads)
            # Without a lease, routing never gets as far as finding that it must wait for a worker.
            for job, route in heads:
                if route.blocked_on is not None:
                    self._queues.set_aside(job, route.blocked_on, route.look_at_s)

    def _bid(self, name: str, job: Job, route: Route, clock_offset_s: float, now_s: float) -> Bid | None:
        # A split route names only the best backend to answer, and other replicas may have filled that.
        endpoints = (
            self._router.route(job, {}, now_s, receives=True).endpoints
            if route.prefill_worker
            else route.endpoints
        )
        if not endpoints:
            return None
        key = self.policy.shared_key(job, clock_offset_s)
        model_queue = self._model_queues[job.queue_key]
        return Bid(
            name,
            job.queue_key,
            job.service_class,
            *self._rank(job),
            (model_queue.count_like(job) if self._shares_floors and not job.promoted else len(model_queue))
            > 1,
            None if job.promoted else self._account(job),
            min(max(key, -_FARTHEST_KEY), _FARTHEST_KEY),
            counted_tenant(job),
            job.quota.max_running,
            [
                (endpoint.slots_for(job.queue_key), endpoint.slots_open_to(job, now_s))
                for endpoint in endpoints
            ],
            self._floors.earned_s(job),
        )

    def _rank(self, job: Job) -> tuple[float, bool]:
        if job.promoted:
            return _PROMOTED_RANK, False
        if not self.policy.class_order.has_precedence:
            return 0.0, False
        return self._model_queues[job.queue_key].class_order.rank(job), self._has_earned(job)

    def _has_earned(self, job: Job) -> bool:
        floor = self.policy.config.classes[job.service_class].floor
        return self._shares_floors and self._floors.has_earned(job, floor)

    # Accounts

    def _account(self, job: Job) -> Account | None:
        return Account(job.queue_key, job.service_class, job.tenant) if self.policy.shares_by_tenant else None

    def _start(self, choice: Pick, now_s: float) -> Start:
        job = choice.job
        self._full_elsewhere.discard(job.tenant)  # or a retry would lift a limit that it reaches here
        if self._turn:
            self._on_floor.add(job)
        self._tell(job, job.size_s, self._turn.earned_s if self._turn else 0.0)
        self._charged_s[job] = job.size_s
        self._note_charge(job, job.size_s)
        return super()._start(choice, now_s)

    def _correct_charge(self, job: Job, used_s: float) -> None:
        self._note_charge(job, extra_s := used_s - self._charged_s.pop(job))
        self._tell(job, extra_s, None)
        self._on_floor.discard(job)
        super()._correct_charge(job, used_s)

    def _note_charge(self, job: Job, seconds: float) -> None:
        if self._leases.required and (account := self._account(job)):
            self.charges.append((account, seconds / job.quota.weight))

    def _tell(self, job: Job, seconds: float, earned_s: float | None) -> None:
        if self._leases.required:  # under any policy, since another replica's may have floors
            self.hear(
                news := FloorNews(job.queue_key, job.service_class, seconds, job in self._on_floor, earned_s)
            )
            self.floor_news.append(news)
