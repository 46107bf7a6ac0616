"""One replica's reckoning of the batch class's floor of 5%, while higher classes run elsewhere."""

from dataclasses import replace

import pytest

from policies import events
from policies.config import DEFAULT_CLASSES, SchedulerConfig
from policies.distributed.shared_floors import FloorNews
from policies.endpoints.capacity import Capacity
from policies.job import Quota
from policies.ordering import Fair, Fifo
from policies.queue_key import DEFAULT_QUEUE, QueueKey
from tests.policies.driving import BATCH, INTERACTIVE
from tests.policies.replica import Replica

TURN_S = 19  # of other classes' time, for each second of its own


@pytest.fixture
def replica():
    return Replica({"gpu": Capacity(2)})


def others_s_until_lifted(replica, queue_key=""):
    for seconds in range(1000):
        if any(bid.on_floor for bid in replica.bids()):
            return seconds
        replica.allocator.hear(FloorNews(QueueKey(queue_key), INTERACTIVE, 1.0, False, 0.0))
    return None


def take_turn(replica, job, took_s):
    waited_s = others_s_until_lifted(replica)
    replica.grant("gpu", on_floor=True)
    replica.wait(took_s)
    replica.finish(job)
    return waited_s


@pytest.mark.parametrize("queued", [True, False], ids=["queued together", "one at a time"])
@pytest.mark.parametrize("took_s", [0.25, 1.0, 4.0])
def test_it_is_of_real_time_whatever_the_forecast(replica, took_s, queued):
    jobs = (replica.submit(str(number), 1.0, service_class=BATCH) for number in range(200))
    others_s = sum(take_turn(replica, job, took_s) for job in (list(jobs) if queued else jobs))
    assert others_s == pytest.approx(200 * took_s * TURN_S, rel=0.02)


def test_a_long_job_that_passed_nobody_leaves_no_debt(replica):
    long = replica.submit("long", 100.0, service_class=BATCH)
    replica.grant("gpu")
    replica.wait(1000)
    replica.finish(long)
    replica.submit("short", service_class=BATCH)
    assert others_s_until_lifted(replica) == pytest.approx(TURN_S, abs=1)


def test_a_class_earns_nothing_before_it_waits_or_while_only_it_runs(replica):
    replica.allocator.hear(FloorNews(DEFAULT_QUEUE, INTERACTIVE, 1000.0, False, 0.0))
    replica.submit("batch", service_class=BATCH)
    replica.allocator.hear(FloorNews(DEFAULT_QUEUE, BATCH, 1000.0, False, None))
    replica.wait(1000)
    assert others_s_until_lifted(replica) == pytest.approx(TURN_S, abs=1)


@pytest.mark.parametrize("queue_key", ["", "other"], ids=["of its model", "of another"])
def test_a_class_behind_another_bids_too_and_its_turn_is_its_own(replica, queue_key):
    replica.submit("batch", service_class=BATCH)
    replica.submit("chat", queue_key=queue_key, service_class=INTERACTIVE)
    others_s_until_lifted(replica, queue_key)
    assert [bid.service_class for bid in replica.bids()] == [BATCH, INTERACTIVE]
    replica.grant("gpu", on_floor=True)
    assert replica.started == ["batch"]


def test_a_model_with_slots_of_its_own_earns_nothing_from_another():
    replica = Replica({"gpu": Capacity(1, per_model=True)})
    replica.submit("batch", queue_key="a", service_class=BATCH)
    assert others_s_until_lifted(replica, "b") is None


def test_a_replica_that_is_alone_keeps_floors_by_itself():
    replica = Replica({"gpu": Capacity(1)})
    replica.submit("batch", service_class=BATCH)
    for number in range(30):
        replica.submit(str(number), service_class=INTERACTIVE)
    replica.go_alone()
    assert replica.drain().index("batch") == pytest.approx(TURN_S, abs=1)


def test_a_class_that_cannot_run_earns_nothing(replica):
    quota = Quota(max_running=1)
    running = replica.submit("running", service_class=BATCH, tenant="etl", quota=quota)
    replica.submit("blocked", service_class=BATCH, tenant="etl", quota=quota)
    replica.grant("gpu", tenant="etl")
    assert replica.bids() == []
    replica.allocator.hear(FloorNews(DEFAULT_QUEUE, INTERACTIVE, 1000.0, False, 0.0))
    replica.wait(1)
    replica.finish(running)
    assert others_s_until_lifted(replica) == pytest.approx(TURN_S, abs=1)


def test_models_that_share_slots_share_one_floor(replica):
    for queue_key in "ab":
        replica.submit(queue_key, queue_key=queue_key, service_class=BATCH)
    assert others_s_until_lifted(replica, "a") == pytest.approx(2 * TURN_S, abs=1)


def test_a_turn_is_used_though_another_queue_wants_the_memory():
    replica = Replica({"gpu": Capacity(1, per_model=True, installed=frozenset("a"))})
    replica.observe("a")
    replica.submit("needs a reload", queue_key="a 8192", service_class=INTERACTIVE)
    replica.submit("batch", queue_key="a", service_class=BATCH)
    others_s_until_lifted(replica, "a")
    replica.grant("gpu", queue_key="a", on_floor=True)
    assert replica.started == ["batch"]


def test_a_floor_that_was_earned_while_another_model_had_the_memory_is_spent_on_one_turn():
    replica = Replica(
        {"gpu": Capacity(1, per_model=True, one_model_at_a_time=True, installed=frozenset("ab"))}
    )
    replica.observe("a")
    jobs = [replica.submit("batch", queue_key="b", service_class=BATCH) for _ in range(10)]
    replica.allocator.hear(FloorNews(QueueKey("a"), INTERACTIVE, 3.5 * TURN_S, False, 0.0))
    replica.submit("chat", queue_key="a", service_class=INTERACTIVE)
    replica.observe("b")
    for job in jobs:
        replica.grant("gpu", queue_key="b")
        if job.state.backend:
            replica.wait(1)
            replica.finish(job)
    assert replica.started == ["batch"] * 3


def test_a_replica_whose_policy_has_no_floors_still_pays_them(replica):
    replica.note(replica.scheduler.handle(events.SetPolicy(Fifo(SchedulerConfig())), 0))
    replica.submit("chat", 3.0, service_class=INTERACTIVE)
    replica.grant("gpu")
    assert replica.allocator.floor_news == [FloorNews(DEFAULT_QUEUE, INTERACTIVE, 3.0, False, 0.0)]


@pytest.mark.parametrize("need", [{"only_on": frozenset({"gpu"})}, {"adapter": "x"}], ids=["pinned", "LoRA"])
def test_a_job_that_only_one_backend_can_take_earns_too(need):
    replica = Replica({"gpu": Capacity(1, adapters=frozenset("x")), "other": Capacity(1)})
    replica.submit("batch", service_class=BATCH, **need)
    assert others_s_until_lifted(replica) == pytest.approx(TURN_S, abs=1)


@pytest.mark.parametrize("queue_key", ["a", "b"], ids=["of its model", "of another"])
def test_turns_that_were_earned_elsewhere_leave_no_debt(replica, queue_key):
    for _ in range(100):
        replica.allocator.hear(FloorNews(QueueKey(queue_key), INTERACTIVE, TURN_S, False, 0.0))
        replica.allocator.hear(FloorNews(QueueKey("a"), BATCH, 1.0, True, TURN_S))
    replica.submit("batch", queue_key="a", service_class=BATCH)
    assert others_s_until_lifted(replica, queue_key) == pytest.approx(TURN_S, abs=1)


def test_a_wait_that_two_replicas_report_pays_for_one_turn(replica):
    replica.allocator.hear(FloorNews(DEFAULT_QUEUE, INTERACTIVE, TURN_S, False, 0.0))
    for _ in range(2):
        replica.allocator.hear(FloorNews(DEFAULT_QUEUE, BATCH, 1.0, True, TURN_S))
    replica.submit("batch", service_class=BATCH)
    assert others_s_until_lifted(replica) == pytest.approx(2 * TURN_S, abs=1)


def test_a_floor_that_is_set_to_zero_gives_no_more_turns(replica):
    replica.allocator.hear(FloorNews(DEFAULT_QUEUE, INTERACTIVE, 1000.0, False, 0.0))
    replica.allocator.hear(FloorNews(DEFAULT_QUEUE, BATCH, 1.0, True, 1000.0))
    replica.submit("batch", service_class=BATCH)
    assert others_s_until_lifted(replica) == 0
    classes = {**DEFAULT_CLASSES, BATCH: replace(DEFAULT_CLASSES[BATCH], floor=0.0)}
    replica.send(events.SetPolicy(Fair(SchedulerConfig(classes=classes))))
    assert others_s_until_lifted(replica) is None
