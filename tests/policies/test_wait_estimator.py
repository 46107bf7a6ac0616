import random

import pytest

from policies import events
from policies.endpoints.capacity import Capacity
from policies.job import Progress, ServiceClass
from policies.ordering import POLICIES, Fifo
from policies.queue_key import QueueKey
from tests.policies.driving import Desk


def waits_s(desk):
    return [wait_s for _, _, wait_s in desk.view.waiting(desk.now_s)]


@pytest.mark.parametrize("policy", POLICIES.values())
def test_positions_and_waits_come_true_when_forecasts_hold(policy):
    desk, rng = Desk(policy, stretch=1000), random.Random(1)  # the estimate foresees no job becoming overdue
    for number in range(80):
        service_class = rng.choice(list(ServiceClass))
        desk.submit(str(number), rng.uniform(1, 12), tenant=rng.choice("aaaab"), service_class=service_class)
    desk.finish(next(desk.scheduler.pool.running()))  # it started unopposed, so is charged only now
    ranked = list(desk.view.waiting(0))
    assert [position for _, position, _ in ranked] == list(range(1, 79))
    assert [job.id for job, _, _ in ranked] == desk.drain()[2:]
    assert [wait_s for _, _, wait_s in ranked] == pytest.approx([job.state.started_s for job, _, _ in ranked])


def test_waits_count_every_slot_and_no_more():
    desk = Desk(Fifo, Capacity(2))
    for seconds in (10, 4, 1, 20, 1):
        desk.submit("job", seconds)
    assert waits_s(desk) == pytest.approx([4, 5, 10])
    desk.scheduler.handle(events.SetCapacity("gpu", Capacity(1)), 0)
    assert waits_s(desk) == pytest.approx([10, 11, 31])


def test_an_answer_that_outruns_its_forecast_still_has_some_way_to_go():
    desk = Desk()
    desk.submit("running", 1, progress=Progress(4000))
    desk.submit("waiter")
    desk.wait(100)
    assert waits_s(desk)[0] > 10


def test_the_wait_for_another_variant_counts_the_running_answer_and_the_load():
    desk = Desk(capacity=Capacity(1, per_model=True, installed=frozenset("a")))
    desk.observe("a")
    desk.submit("running", 10, queue_key="a")
    desk.submit("waiter", queue_key="a wide")
    assert waits_s(desk) == pytest.approx([10 + desk.scheduler.costs.of(QueueKey("a", "wide")).load_s])
