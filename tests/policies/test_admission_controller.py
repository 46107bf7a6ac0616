from dataclasses import replace

import pytest

from policies.config import DEFAULT_CLASSES
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.job import Outcome, Quota, ServiceClass
from policies.ordering import Deadline, Fair
from tests.policies.driving import BATCH, Desk


def test_the_flooder_is_refused_and_not_the_newcomer():
    desk = Desk(max_requests=4)
    for number in range(6):
        desk.submit(f"flood {number}", tenant="flooder")
    assert desk.outcomes == {"flood 5": Outcome.QUEUE_FULL}
    assert desk.view.refusal(desk.job("probe", tenant="flooder"), 0).outcome is Outcome.QUEUE_FULL
    assert desk.view.refusal(desk.job("probe", tenant="new"), 0) is None
    desk.submit("newcomer", tenant="new")
    assert list(desk.outcomes) == ["flood 5", "flood 4"]
    assert "newcomer" in desk.drain()


def test_nobody_is_evicted_for_one_who_would_hold_as_much():
    desk = Desk(max_requests=2)
    for name in "abcd":
        desk.submit(name, tenant=name)
    assert desk.outcomes == {"d": Outcome.QUEUE_FULL}


def test_nobody_is_evicted_for_one_who_cannot_meet_a_deadline():
    desk = Desk(Deadline, max_requests=3)
    for number in range(4):
        desk.submit(str(number), 10, tenant="flooder")
    desk.submit("hopeless", deadline_s=2)
    assert desk.outcomes == {"hopeless": Outcome.DEADLINE_MISSED}


def test_a_caller_gains_no_share_by_using_every_class():
    desk = Desk(max_requests=9)
    desk.submit("running")
    for number in range(9):
        desk.submit(f"flood {number}", tenant="flooder", service_class=list(ServiceClass)[number % 3])
    for number in range(9):
        desk.submit(f"other {number}", tenant="other")
    assert desk.view.waiting_count_of("other") == 4


def test_a_tenants_own_batch_flood_does_not_keep_its_urgent_request_out():
    desk = Desk(max_requests=3)
    for number in range(4):
        desk.submit(str(number), service_class=BATCH)
    desk.submit("urgent")
    assert desk.outcomes == {"3": Outcome.QUEUE_FULL}


def test_a_full_queue_is_divided_by_weight():
    desk = Desk(max_requests=8)
    for tenant, weight in (("light", 1), ("heavy", 3), ("light", 1)):
        for number in range(12):
            desk.submit(f"{tenant} {number}", tenant=tenant, quota=Quota(weight))
    assert desk.view.waiting_count_of("heavy") == 6


def test_a_tenant_keeps_to_its_share_of_the_queue():
    desk = Desk(max_requests=10)
    for number in range(5):
        desk.submit(str(number), tenant="capped", quota=Quota(max_queue_share=0.3))
    desk.submit("other")
    assert desk.outcomes == {"4": Outcome.QUEUE_FULL}


def test_a_tenant_keeps_to_its_concurrency_and_blocks_nobody():
    desk = Desk(capacity=Capacity(3))
    first, *_ = [desk.submit(name, tenant="narrow", quota=Quota(max_running=2)) for name in "abc"]
    desk.finish(desk.submit("other", 100))
    assert desk.started == ["a", "b", "other"]
    desk.finish(first)
    assert desk.started[-1] == "c"


def test_a_request_rate_allows_a_minute_at_once_and_says_when_to_return():
    desk, quota = Desk(), Quota(requests_per_minute=3)
    for name in "abcd":
        desk.submit(name, quota=quota)
    desk.submit("other", tenant="other", quota=quota)
    assert desk.refused["d"].retry_after_s == pytest.approx(20)
    desk.wait(19)
    desk.submit("early", quota=quota)
    desk.wait(1)
    desk.submit("on time", quota=quota)
    assert desk.outcomes == {"d": Outcome.RATE_LIMITED, "early": Outcome.RATE_LIMITED}


@pytest.mark.parametrize(("forecast_s", "used_tokens", "refused"), [(1, 2000, True), (50, 40, False)])
def test_a_token_rate_counts_what_was_used(forecast_s, used_tokens, refused):
    desk, quota = Desk(), Quota(tokens_per_minute=1000)
    desk.finish(desk.submit("first", forecast_s, quota=quota), Served(0, used_tokens, whole=False))
    desk.submit("second", quota=quota)
    assert desk.outcomes == ({"second": Outcome.RATE_LIMITED} if refused else {})


def test_by_default_nobody_is_refused_for_having_waited():
    desk = Desk()
    desk.submit("running")
    for service_class in ServiceClass:
        desk.submit(service_class, service_class=service_class)
    desk.wait(10**6)
    assert (desk.outcomes, desk.view.waiting_count) == ({}, 4)


def test_a_class_may_be_given_a_longest_wait():
    standard = replace(DEFAULT_CLASSES[ServiceClass.STANDARD], max_wait_s=600)
    desk = Desk(classes={**DEFAULT_CLASSES, ServiceClass.STANDARD: standard})
    desk.submit("running")
    desk.submit("standard")
    desk.submit("batch", service_class=BATCH)
    desk.wait(599)
    assert not desk.outcomes
    desk.wait(10**6)
    assert desk.outcomes == {"standard": Outcome.WAITED_TOO_LONG}


def test_deadline_refuses_at_once_what_cannot_be_met():
    desk = Desk(Deadline)
    desk.submit("running", 10)
    desk.submit("feasible", 5, deadline_s=16)
    desk.submit("behind both", 2, deadline_s=16.5)
    assert desk.outcomes == {"behind both": Outcome.DEADLINE_MISSED}
    assert "about 15.0 s" in desk.refused["behind both"].reason


@pytest.mark.parametrize(("policy", "gives_up_s"), [(Deadline, 15), (Fair, 20)])
def test_a_waiter_is_refused_when_its_deadline_goes_out_of_reach(policy, gives_up_s):
    desk = Desk(policy)
    desk.submit("overruns")
    desk.submit("waiter", 5, deadline_s=20)
    desk.wait(gives_up_s - 0.1)
    assert not desk.outcomes
    desk.wait(0.2)
    assert desk.outcomes == {"waiter": Outcome.DEADLINE_MISSED}
