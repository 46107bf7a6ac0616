"""Stands in for Redis, so that the invariant fuzzer can run several replicas in one process."""

from collections import Counter
from collections.abc import Callable
from typing import Protocol, TypeAlias

from policies import events
from policies.distributed.allocator import LeasedAllocator
from policies.distributed.leases import Lease, SlotGroup

RETRY_S = 0.25  # a grantor may wait this long before it offers again a lease that went unused

Send: TypeAlias = Callable[[events.Event], None]


class Grantor(Protocol):
    def join(self, allocator: LeasedAllocator, send: Send) -> None:
        """`send` reaches that replica's scheduler."""

    def settle(self, now_s: float) -> None:
        """Grants leases until no bid can use one."""


class MemoryGrantor:
    """Counts slots and tenants' running jobs, and grants by rank and key. It shares no debts or floors."""

    def __init__(self) -> None:
        self._replicas: dict[LeasedAllocator, Send] = {}

    def join(self, allocator: LeasedAllocator, send: Send) -> None:
        self._replicas[allocator] = send
        allocator.join()

    def settle(self, now_s: float) -> None:
        for allocator in self._replicas:
            allocator.retry_tenants()
        while self._grant_one(now_s):
            pass

    def _grant_one(self, now_s: float) -> bool:
        """False if nothing changed."""
        slots = sum((each.held_slots() for each in self._replicas), Counter[SlotGroup]())
        tenants = sum((each.held_by_tenant() for each in self._replicas), Counter[str]())
        bids = [(bid, each) for each in self._replicas for bid in each.bids(0.0, now_s)]
        for bid, allocator in sorted(bids, key=lambda pair: (pair[0].rank, pair[0].key)):
            if tenants[bid.tenant] >= bid.max_running:
                allocator.tenants_are_full([bid.tenant])
                return True
            waiting_count = allocator.waiting_count
            for group in (group for group, limit in bid.options if slots[group] < limit):
                self._replicas[allocator](events.Grant(Lease(group, bid.tenant)))
                if allocator.waiting_count < waiting_count:
                    return True
        return False
