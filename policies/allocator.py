"""Where the scheduler gets its slots. Every start, a resume included, takes one from an allocator.

The scheduler decides who goes next and where, among the slots that are on offer. On its own it is offered
every slot that it sees free. Among replicas it is offered one at a time: see `policies.distributed`.
"""

from policies.job import Job
from policies.offer import EVERY_SLOT, Offer
from policies.queueing.queues import Queues
from policies.routing.prefill_decode import PrefillDecodeRouter


class SlotAllocator:
    """The base is for a scheduler that has the backends to itself, and so has nobody to ask or tell."""

    exclusive = True  # nobody else uses the backends, so a job can be paused, or wait for a busy backend
    offer = EVERY_SLOT  # what may be taken now, without a grant

    def attach(self, queues: Queues, router: PrefillDecodeRouter) -> None:
        """At the start, and whenever a new policy brings new queues."""

    def acquire(self, job: Job, offer: Offer) -> None:
        """The job starts on a slot of this offer."""

    def release(self, job: Job, used_s: float) -> None:
        """Its attempt is over, and took this much of the backend's time."""
