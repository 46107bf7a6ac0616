"""What replicas compete for, what they bid, and what they win."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from policies.endpoints.endpoint import Endpoint
from policies.job import Job, ServiceClass
from policies.offer import Offer
from policies.queue_key import DEFAULT_QUEUE, QueueKey


class SlotGroup(NamedTuple):
    """The slots that a set of jobs compete for."""

    backend: str
    queue_key: QueueKey  # the default unless each model queue has slots of its own


class Account(NamedTuple):
    queue_key: QueueKey
    service_class: ServiceClass
    tenant: str


@dataclass(frozen=True, slots=True)
class Bid:
    """Bids are compared by rank, then by the debt on their accounts, then by key."""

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
    options: list[tuple[SlotGroup, int]]  # the best first, each with how many slots it has in all
    waited_s: float = field(compare=False)  # towards its floor. A change is not worth a call by itself


class Lease(Offer):
    """One slot, for one job."""

    lasts = False

    def __init__(self, group: SlotGroup | None, tenant: str = "", turn: Bid | None = None) -> None:
        self.group = group
        self.tenant = tenant  # empty unless the tenant's running jobs are limited, and so counted
        self.turn = turn  # the bid that won it by passing a higher class
        self.only_for = (turn.queue_key, turn.service_class) if turn else None

    def covers(self, job: Job, endpoint: Endpoint) -> bool:
        return (
            self.group is not None
            and self.group == slot_group(endpoint, job.queue_key)
            and self.tenant == counted_tenant(job)
        )


NO_LEASE = Lease(None)


def slot_group(endpoint: Endpoint, queue_key: QueueKey) -> SlotGroup:
    return SlotGroup(endpoint.name, queue_key if endpoint.capacity.per_model else DEFAULT_QUEUE)


def counted_tenant(job: Job) -> str:
    return job.tenant if job.quota.max_running < math.inf else ""
