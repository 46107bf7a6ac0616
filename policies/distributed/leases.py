"""What a replica may start when others use the same backends. All of its endpoints share one of these."""

import math
from typing import NamedTuple

from policies.job import Job
from policies.queue_key import QueueKey


class Slots(NamedTuple):
    """The slots that a set of jobs compete for."""

    backend: str
    queue_key: QueueKey  # the default unless each model queue has slots of its own


class Lease(NamedTuple):
    slots: Slots
    tenant: str  # empty unless the tenant's running jobs are limited, and so counted


def counted_tenant(job: Job) -> str:
    return job.tenant if job.quota.max_running < math.inf else ""


class Leases:
    def __init__(self) -> None:
        self.shared = False  # other replicas exist, so a backend that looks busy or free may not be
        self.required = False
        self.unused: list[Lease] = []
        self.divisor = 1  # of every backend's slots, while replicas cannot hear from one another
        self.divisors: dict[str, int] = {}  # by backend, for those that only some replicas can reach
