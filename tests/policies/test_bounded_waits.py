"""Within a class, nobody waits more than three times what FCFS would cost, plus their own stretch."""

import math
from collections import Counter

import pytest

from policies import events
from policies.config import PauseConfig
from policies.endpoints.capacity import Capacity, Load
from policies.estimates.cost_model import Served
from policies.ordering import Fair
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import closed_loops, exactly
from tests.policies.driving import BATCH, INTERACTIVE, Desk, ended_s, patient, request

ENGINE = EngineSpec(decode_tokens_per_s=40)


def bound_s(direct, ours):
    return 3 * direct.latency_s + 6 * ours.size_s


@pytest.mark.parametrize("tenants", [1, 500])
def test_a_flood_of_short_requests_passes_a_long_one_only_for_a_while(tenants):
    flood = [request(20, arrival_s=1, tenant=str(number % tenants)) for number in range(500)]
    requests = [request(100, tenant="0"), request(400, arrival_s=0.5, tenant="0"), *flood]
    ours, direct = simulate(requests, ENGINE, patient()).rows, simulate_direct(requests, ENGINE).rows
    assert 6 * ours[1].size_s < ours[1].queue_s < bound_s(direct[1], ours[1]) < ours[-1].queue_s


def test_time_spent_paused_counts_towards_the_bound():
    requests = [request(120), *(request(4, arrival_s=0.2) for _ in range(400))]
    ours = simulate(requests, ENGINE, patient(pausing=PauseConfig())).rows[0]
    assert 10 < ours.paused_s < bound_s(simulate_direct(requests, ENGINE).rows[0], ours)


def test_late_requests_before_a_batching_engine_are_within_the_bound_too():
    requests, spec = closed_loops([[request(200)] * 10] * 200), BatchingSpec(max_running=16)
    ours, direct = simulate(requests, spec, patient()).rows, simulate_direct(requests, spec).rows
    slowest = max(direct, key=lambda row: row.latency_s)
    assert slowest.latency_s > 10  # so that they are late
    assert all(row.queue_s < bound_s(slowest, row) for row in ours)
    answers = Counter(row.request // 10 for row in ours if ended_s(row) < max(map(ended_s, ours)) / 2)
    assert len(answers) == 200


def test_the_bound_does_not_lift_a_request_over_a_higher_class():
    desk = Desk()
    desk.submit("running")
    desk.submit("long", 5, service_class=BATCH)
    for _ in range(60):
        desk.submit("standard")
    assert desk.drain()[-1] == "long"


def test_the_bound_moves_nobody_back_under_a_subclass_whose_keys_are_not_times():
    class BySize(Fair):
        def key(self, job):
            return job.size_s

    desk = Desk(BySize)
    desk.wait(1000)
    desk.submit("running")
    desk.submit("overdue", 2)
    for _ in range(40):
        desk.submit("short")
    desk.submit("long", 50)
    assert desk.drain()[-1] == "long"


def test_requests_that_leave_make_nobody_overdue():
    desk = Desk()
    desk.submit("running")
    for _ in range(30):
        desk.submit("ahead", 2)
    desk.submit("long", 3)
    for _ in range(100):
        desk.finish(desk.submit("leaves", 10))
    for _ in range(50):
        desk.submit("short")
    assert desk.drain()[-1] == "long"


def test_a_waiting_request_is_sized_by_the_speed_that_has_been_learned_since():
    requests, fast = closed_loops([[request(160)] * 40] * 8), EngineSpec(decode_tokens_per_s=800)
    ours, direct = simulate(requests, fast, patient()).rows, simulate_direct(requests, fast).rows
    assert max(row.latency_s for row in ours) < 1.2 * max(row.latency_s for row in direct)


def test_a_waiting_request_moves_when_its_forecast_is_revised():
    desk = Desk()
    running = desk.submit("running")
    revised = desk.submit("revised", 10)
    desk.submit("other", 5)
    revised.length = exactly(40)
    desk.send(events.Resize(revised))
    desk.finish(running, Served(0, 0, whole=False))
    assert desk.started == ["running", "revised"]


def behind_a_backlog(gives_up_s, **later):
    """It takes 10 s, and its turn would come after 40 s. A short request arrives each second."""
    desk = Desk()
    running = desk.submit("earlier", 40)
    desk.submit("impatient", 10, gives_up_s=gives_up_s)
    for _ in range(40):
        desk.wait(1)
        desk.submit("later", **later)
    desk.finish(running)
    return desk.drain().index("impatient") - 1


@pytest.mark.parametrize(("gives_up_s", "passed_by"), [(5, 0), (89, 0), (109, 10), (math.inf, 40)])
def test_nobody_later_passes_once_half_of_a_clients_patience_is_gone(gives_up_s, passed_by):
    assert behind_a_backlog(gives_up_s) == passed_by


def test_impatience_does_not_lift_a_request_over_a_higher_class():
    assert behind_a_backlog(5, service_class=INTERACTIVE) > 30


def test_impatience_does_not_lift_a_request_over_an_earlier_one_that_is_due():
    desk = Desk()
    desk.submit("running", 20)
    desk.submit("earlier")
    desk.wait(10)
    desk.submit("impatient", gives_up_s=11)
    assert desk.drain()[1:] == ["earlier", "impatient"]


@pytest.mark.parametrize(
    ("gives_up_s", "first"),
    [(10, "old"), (30, "old"), (100, "new")],
    ids=["before it is late", "after it is late", "still patient"],
)
def test_a_late_request_stops_yielding_once_half_of_its_clients_patience_is_gone(gives_up_s, first):
    desk = Desk(capacity=Capacity(1, adaptive=True))
    running = [desk.submit("running", 20) for _ in range(2)]
    full = events.ReportLoad("gpu", Load(running=1, waiting=1))
    desk.send(full)
    desk.submit("old", gives_up_s=gives_up_s)
    for _ in range(80):
        desk.wait(0.25)
        desk.send(full)
    desk.submit("new")
    assert desk.started == ["running"] * 2
    for job in running:
        desk.finish(job)
    assert desk.started[2] == first
