import pytest

from policies import events
from policies.config import SchedulerConfig
from policies.ordering import Aging, Deadline, Fair, Fifo, Policy, ShortestFirst
from tests.policies.driving import BATCH, INTERACTIVE, Desk


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        (Fifo, ["long", "soon", "late"]),
        (ShortestFirst, ["late", "soon", "long"]),
        (Aging, ["soon", "long", "late"]),
        (Fair, ["soon", "long", "late"]),
    ],
)
def test_only_those_who_come_soon_overtake_an_aged_job(policy, order):
    desk = Desk(policy, stretch=10)
    desk.submit("running", 200)
    desk.submit("long", 10)
    desk.wait(50)
    desk.submit("soon", 2)
    desk.wait(51)
    desk.submit("late", 1)
    assert desk.drain()[1:] == order


def test_deadline_goes_by_slack_and_a_class_has_a_default():
    desk = Desk(Deadline)
    desk.submit("running")
    desk.submit("batch", service_class=BATCH)
    desk.submit("slack 39", 1, deadline_s=40)
    desk.submit("slack 29", 1, service_class=INTERACTIVE)
    desk.submit("slack 25", 20, deadline_s=45)
    assert desk.drain()[1:] == ["slack 25", "slack 29", "slack 39", "batch"]


def test_a_new_policy_reorders_the_queue_and_drops_nobody():
    desk = Desk(Fifo)
    for seconds in (4, 3, 2, 1):
        desk.submit(str(seconds), seconds)
    desk.note(desk.scheduler.handle(events.SetPolicy(ShortestFirst(SchedulerConfig(max_requests=1))), 0))
    assert desk.drain() == ["4", "1", "2", "3"]


def test_a_new_policy_that_raises_changes_nothing():
    class Broken(Policy):
        def key(self, job):
            raise KeyError(job.tenant)

    desk = Desk(Fifo)
    for name in "abc":
        desk.submit(name)
    with pytest.raises(KeyError):
        desk.scheduler.handle(events.SetPolicy(Broken(SchedulerConfig())), 0)
    desk.submit("d")
    assert desk.drain() == list("abcd")


def test_a_requeued_job_keeps_its_place():
    desk = Desk(Fifo)
    first = desk.submit("first")
    desk.submit("second")
    desk.note(desk.scheduler.handle(events.Requeue(first), 0))
    assert desk.drain() == ["first", "first", "second"]
