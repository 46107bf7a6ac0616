"""The slot allocator of one replica among several. While it is joined, a job starts only on a lease.

Its driver carries its bids to whoever grants leases, and each lease to the scheduler as a `Grant`. The other
calls change what may start, so the driver follows them with a `Tick`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from policies.admission.quotas import RateLimit
from policies.allocator import SlotAllocator
from policies.classes import Floors, Strict, passes_higher_class
from policies.distributed.bidder import Bidder, account_of
from policies.distributed.leases import NO_LEASE, Account, Bid, Lease, SlotGroup, slot_group
from policies.distributed.shared_floors import FloorNews, SharedFloors
from policies.job import Job, ServiceClass
from policies.offer import EVERY_SLOT, Offer
from policies.queue_key import DEFAULT_QUEUE, QueueKey
from policies.queueing.queues import Queues
from policies.routing.prefill_decode import PrefillDecodeRouter


class LeasedAllocator(SlotAllocator):
    exclusive = False  # a paused answer would have to hold a lease while another used it

    def __init__(self) -> None:
        self.floors = SharedFloors()
        self.charges: list[tuple[Account, float]] = []  # weighted seconds; the driver takes them away
        self.floor_news: list[FloorNews] = []  # likewise
        self.on_floor: set[Job] = set()  # running jobs that passed a higher class
        self._charged_s: dict[Job, float] = {}
        self._full_elsewhere: set[str] = set()

    # For the scheduler

    def attach(self, queues: Queues, router: PrefillDecodeRouter) -> None:
        self._queues, self._router = queues, router
        shares_floors = self.joined and issubclass(queues.policy.class_order, Floors)
        self._bidder = Bidder(queues, router, self.floors if shares_floors else None)
        # A model queue's own floors would pay a class a second time.
        if shares_floors:
            queues.order_classes_by(Strict, self._bidder.has_earned)
        else:
            queues.order_classes_by(queues.policy.class_order, None)

    def acquire(self, job: Job, offer: Offer) -> None:
        self._full_elsewhere.discard(job.tenant)  # or a retry would lift a limit that it reaches here
        waited_s = 0.0
        if isinstance(offer, Lease) and (offer.turn or self._keeps_memory_on_floor(job, offer)):
            self.on_floor.add(job)
            waited_s = offer.turn.waited_s if offer.turn else self.floors.waited_s(job)
        self._charged_s[job] = job.size_s
        self._charge(job, job.size_s, waited_s)

    def release(self, job: Job, used_s: float) -> None:
        self._charge(job, used_s - self._charged_s.pop(job), None)
        self.on_floor.discard(job)

    # What it tells the others

    @property
    def joined(self) -> bool:
        return self.offer is NO_LEASE

    @property
    def rates(self) -> Mapping[str, RateLimit]:
        return self._queues.tenants.rates

    @property
    def waiting_count(self) -> int:
        return len(self._queues.admission.waiting)

    def typical_s(self, queue_key: QueueKey) -> float:
        return self._queues.costs.of(queue_key).typical_s

    def bids(self, clock_offset_s: float, now_s: float) -> list[Bid]:
        """The best first. The offset turns our clock into the shared one."""
        return self._bidder.bids(clock_offset_s, now_s)

    def held_slots(self) -> Counter[SlotGroup]:
        held: Counter[SlotGroup] = Counter()
        for endpoint in self._queues.pool.endpoints.values():
            for queue_key, jobs in endpoint.slots.running.items():
                held[slot_group(endpoint, queue_key)] += len(jobs)
        return held

    def held_by_tenant(self) -> Counter[str]:
        return self._queues.tenants.counted.copy()

    # What it hears

    def join(self) -> None:
        self._queues.pool.divide_slots(1, {})
        self._start_afresh(NO_LEASE)

    def go_alone(self, replicas: int, by_backend: Mapping[str, int]) -> None:
        """`by_backend` counts the replicas of each backend that not all of them can reach."""
        self._queues.pool.divide_slots(replicas, by_backend)
        if self.joined:
            self._start_afresh(EVERY_SLOT)  # nobody would keep our copies of the accounts up
        self.running_elsewhere({})
        self.retry_tenants()

    def tenants_are_full(self, tenants: Iterable[str]) -> None:
        """They are at their limits, over all replicas."""
        newly_full = set(tenants) - self._queues.tenants.at_limit
        self._full_elsewhere |= newly_full
        self._queues.tenants.at_limit |= newly_full

    def retry_tenants(self) -> None:
        """Another replica may have ended a job of a tenant that was full."""
        while self._full_elsewhere:
            self._queues.tenants.at_limit.discard(tenant := self._full_elsewhere.pop())
            self._queues.reopen(tenant)

    def adopt_balance(self, account: Account, spent: float, level: float) -> None:
        """A replica bids for one tenant, so it must pick the one that the shared accounts would."""
        if self.joined:
            self._queues.adopt_balance(*account, spent, level)

    def forget_balances(self) -> None:
        """A debt that the shared accounts do not have would keep its tenant from ever bidding."""
        self._queues.forget_balances()

    def running_elsewhere(self, counts: Mapping[str, int]) -> None:
        """By backend. An engine's limit is only raised while it is full, which no one replica makes it."""
        for name, endpoint in self._queues.pool.endpoints.items():
            if endpoint.batch:
                endpoint.batch.elsewhere = counts.get(name, 0)

    def hear(self, news: FloorNews) -> None:
        floor = self._queues.policy.config.classes[news.service_class].floor
        self.floors.hear(news, floor, self._competitors(news.queue_key))

    def _competitors(self, queue_key: QueueKey) -> Mapping[QueueKey, list[ServiceClass]]:
        """Replicas do not tell one another on which backend a job ran."""
        return self._queues.competitors(queue_key, self._queues.pool.serving(queue_key))

    def _keeps_memory_on_floor(self, job: Job, lease: Lease) -> bool:
        """Whoever grants leases sees no contest between models that have slots of their own."""
        if lease.group is None or lease.group.queue_key == DEFAULT_QUEUE or not self._bidder.has_earned(job):
            return False
        return passes_higher_class(job, self._competitors(job.queue_key))

    def _start_afresh(self, offer: Offer) -> None:
        self.offer = offer
        self.forget_balances()
        self.floors.accounts.clear()
        self.attach(self._queues, self._router)

    def _charge(self, job: Job, seconds: float, waited_s: float | None) -> None:
        if not self.joined:
            return
        if account := account_of(job, self._queues.policy):
            self.charges.append((account, seconds / job.quota.weight))
        # Under any policy, since another replica's may have floors.
        news = FloorNews(job.queue_key, job.service_class, seconds, job in self.on_floor, waited_s)
        self.hear(news)
        self.floor_news.append(news)
