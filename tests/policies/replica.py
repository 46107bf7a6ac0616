"""One replica's scheduler, with leases handed to it by the test."""

from policies.config import SchedulerConfig
from policies.distributed.leases import Lease, Slots
from policies.distributed.sharing import SharedScheduler
from policies.ordering import Fair
from policies.queue_key import QueueKey
from tests.policies.driving import Desk


class Replica(Desk):
    def __init__(self, backends, **config):
        super().__init__()
        self.scheduler = SharedScheduler(Fair(SchedulerConfig(**config)))
        for name, capacity in backends.items():
            self.scheduler.set_capacity(name, capacity, 0)
        self.scheduler.join(0)

    def bids(self):
        return self.scheduler.bids(0, self.now_s)

    def options(self):
        return [{slots.backend: count for slots, count in bid.options} for bid in self.bids()]

    def grant(self, backend, queue_key="", tenant="", on_floor=False):
        lease = Lease(Slots(backend, QueueKey.parse(queue_key)), tenant)
        bid = next(bid for bid in self.bids() if bid.on_floor) if on_floor else None
        self.note(self.scheduler.grant(lease, self.now_s, on_floor=bid))
