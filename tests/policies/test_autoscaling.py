import pytest

from policies import events
from policies.autoscaling import EndpointLoad, measure
from policies.config import SchedulerConfig
from policies.endpoints.capacity import Capacity, Load
from policies.job import Job, Quota
from policies.ordering import Fifo
from policies.scheduler import Scheduler
from policies.view import SchedulerView


class Replica:
    def __init__(self, capacity, backends=1, told=None):
        self.scheduler, self.capacity = Scheduler(Fifo(SchedulerConfig())), capacity
        for number in range(backends):
            self.scheduler.handle(events.SetCapacity(f"b{number}", told or capacity), 0)

    def submit(self, count, size_s=10.0, **fields):
        jobs = [Job(id="j", arrival_s=0, **fields) for _ in range(count)]
        for job in jobs:
            self.scheduler.handle(events.Submit(job), 0)
            job.size_s = size_s
        return jobs

    def demand(self, load=None):
        engines = dict.fromkeys(self.scheduler.pool.endpoints, EndpointLoad(self.capacity, load))
        return pytest.approx(tuple(measure(SchedulerView(self.scheduler), engines, 30)))


def test_it_rises_with_the_queue_and_falls_to_nothing():
    replica = Replica(Capacity(2), backends=2)
    jobs = replica.submit(16)
    assert replica.demand() == (60, 2 + 2)
    for job in jobs[1:]:
        replica.scheduler.handle(events.Finish(job), 1)
    assert replica.demand() == (0, 0.5)
    replica.scheduler.handle(events.Finish(jobs[0]), 1)
    assert replica.demand() == (0, 0)


def test_one_long_request_asks_for_only_one_slot():
    replica = Replica(Capacity(2))
    replica.submit(3, size_s=3000)
    assert replica.demand() == (1500, 1.5)


def test_work_behind_a_tenants_own_limit_asks_for_no_backend():
    replica = Replica(Capacity(4))
    replica.submit(9, quota=Quota(max_running=1))
    assert replica.demand() == (20, 0.25)


def test_work_that_was_sent_on_without_a_slot_counts_as_queued():
    replica = Replica(Capacity(2), told=Capacity(100))
    replica.submit(8)
    assert replica.demand() == (30, 2)


def test_replicas_parts_of_one_batching_engine_add_up_to_how_full_it_is():
    for count, part in ((2, 0.125), (6, 0.375)):
        replica = Replica(Capacity(256, adaptive=True))
        replica.submit(count)
        assert replica.demand(Load(running=8, waiting=0, kv_used=0.5)) == (0, part)
        assert replica.demand(Load(running=8, waiting=1, kv_used=0.5)) == (0, 2 * part)


def test_a_queue_with_no_backend_still_asks_for_one():
    replica = Replica(Capacity(2), backends=0)
    replica.submit(3)
    assert replica.demand() == (30, 1)
