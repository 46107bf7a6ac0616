"""One replica's scheduler, with leases handed to it by the test."""

from policies import events
from policies.config import SchedulerConfig
from policies.distributed.allocator import LeasedAllocator
from policies.distributed.leases import Lease, SlotGroup
from policies.ordering import Fair
from policies.queue_key import QueueKey
from policies.scheduler import Scheduler
from tests.policies.driving import Desk


class Replica(Desk):
    def __init__(self, backends, **config):
        super().__init__()
        self.allocator = LeasedAllocator()
        self.scheduler = Scheduler(Fair(SchedulerConfig(**config)), self.allocator)
        for name, capacity in backends.items():
            self.send(events.SetCapacity(name, capacity))
        self.allocator.join()

    def bids(self):
        return self.allocator.bids(0, self.now_s)

    def options(self):
        return [{group.backend: count for group, count in bid.options} for bid in self.bids()]

    def grant(self, backend, queue_key="", tenant="", on_floor=False):
        turn = next(bid for bid in self.bids() if bid.on_floor) if on_floor else None
        self.send(events.Grant(Lease(SlotGroup(backend, QueueKey.parse(queue_key)), tenant, turn)))

    def go_alone(self):
        self.allocator.go_alone(1, {})
        self.send(events.Tick())
