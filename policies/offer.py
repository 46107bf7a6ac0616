"""The slots that an allocator lets the scheduler fill."""

from policies.endpoints.endpoint import Endpoint
from policies.job import Job, ServiceClass
from policies.queue_key import QueueKey


class Offer:
    """The base covers every free slot."""

    lasts = True  # a slot that is left idle will still be ours, so it can be kept for a cached prompt
    only_for: tuple[QueueKey, ServiceClass] | None = None  # a model queue and class

    def covers(self, job: Job, endpoint: Endpoint) -> bool:
        return True


EVERY_SLOT = Offer()
