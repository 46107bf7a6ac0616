import pytest

from policies.job import Quota
from policies.ordering import Fair, Priority, Weighted
from policies.simulation.simulator import simulate
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import exactly
from tests.policies.driving import BATCH, INTERACTIVE, STANDARD, Desk, patient, request, shares


def backlog(tokens_by_class, **fields):
    return [
        request(tokens, service_class=service_class, **fields)
        for service_class, tokens in tokens_by_class.items()
        for _ in range(50_000 // tokens)  # 1,000 s
    ]


def class_shares(policy, requests, **window):
    return shares(simulate(requests, EngineSpec(), patient(policy)).rows, "service_class", **window)


def test_priority_is_strict():
    desk = Desk(Priority)
    desk.submit("running")
    desk.submit("batch", 0.1, service_class=BATCH)
    desk.submit("standard", 1)
    for _ in range(20):
        desk.submit("interactive", 10, service_class=INTERACTIVE)
    assert desk.drain()[1:] == ["interactive"] * 20 + ["standard", "batch"]


@pytest.mark.parametrize("forecast", [{}, {"length": exactly(5)}], ids=["forecast", "misforecast"])
@pytest.mark.parametrize(("policy", "expected"), [(Weighted, (0.5, 0.3, 0.2)), (Fair, (0.85, 0.1, 0.05))])
def test_backlogged_classes_get_their_weights_or_floors(policy, expected, forecast):
    requests = backlog({INTERACTIVE: 200, STANDARD: 50, BATCH: 100}, **forecast)
    got = class_shares(policy, requests, until_s=1000)
    assert (got[INTERACTIVE], got[STANDARD], got[BATCH]) == pytest.approx(expected, abs=0.004)


def test_an_idle_class_banks_nothing():
    requests = backlog({INTERACTIVE: 100}) + backlog({BATCH: 100}, arrival_s=500)
    assert class_shares(Weighted, requests, since_s=500, until_s=700)[BATCH] == pytest.approx(2 / 7, abs=0.02)


def test_a_class_held_back_by_its_own_limit_banks_nothing():
    requests = [
        *[request(50_000, service_class=BATCH, tenant="narrow", quota=Quota(max_running=1))] * 2,
        *backlog({INTERACTIVE: 100}),
        *backlog({BATCH: 100}, arrival_s=500),
    ]
    rows = simulate(requests, EngineSpec(slots=2, batch_slowdown=0), patient(Weighted)).rows
    assert shares(rows[2:], "service_class", since_s=500, until_s=700)[INTERACTIVE] > 0.7


def test_an_interactive_request_is_next_under_a_flood_of_batch():
    desk = Desk(Fair)
    for _ in range(1000):
        desk.submit("batch", 0.1, service_class=BATCH)
    desk.submit("interactive", 60, service_class=INTERACTIVE)
    assert desk.drain().index("interactive") == 1
