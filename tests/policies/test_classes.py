from dataclasses import replace

import pytest

from policies import events
from policies.config import DEFAULT_CLASSES
from policies.endpoints.capacity import Capacity
from policies.job import Quota
from policies.ordering import Fair, Priority, Weighted
from policies.simulation.simulator import simulate
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import closed_loops, exactly
from tests.policies.driving import BATCH, INTERACTIVE, OLLAMA, STANDARD, Desk, patient, request, shares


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


def on_models(models, service_class, count, **fields):
    return [
        request(queue_key=models[number % len(models)], service_class=service_class, **fields)
        for number in range(count)
    ]


@pytest.mark.parametrize("forecast", [{}, {"length": exactly(5)}], ids=["forecast", "misforecast"])
@pytest.mark.parametrize("models", ["b", "ab", "bcdefghijklmnop"])
def test_a_floor_holds_across_models_that_share_slots(models, forecast):
    requests = on_models("a", INTERACTIVE, 1000) + on_models(models, BATCH, 300, **forecast)
    assert class_shares(Fair, requests, since_s=1000, until_s=2000)[BATCH] == pytest.approx(0.05, abs=0.015)


def test_a_floor_holds_for_a_client_that_sends_one_misforecast_request_at_a_time():
    requests = closed_loops([on_models("b", BATCH, 100, length=exactly(5))]) + on_models(
        "a", INTERACTIVE, 500
    )
    assert class_shares(Fair, requests, until_s=1000)[BATCH] == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("floor", [0.05, 0.2])
def test_a_floor_holds_across_models_that_take_turns_and_the_turns_are_worth_their_loads(floor):
    requests = on_models("a", INTERACTIVE, 1500) + on_models("b", BATCH, 500)
    classes = {**DEFAULT_CLASSES, BATCH: replace(DEFAULT_CLASSES[BATCH], floor=floor)}
    result = simulate(requests, OLLAMA, patient(classes=classes))
    assert shares(result.rows, "service_class", until_s=3000)[BATCH] == pytest.approx(floor, rel=0.15)
    assert result.loads * OLLAMA.load_s < 0.05 * 3000


def test_a_class_runs_up_no_debt_on_a_backend_that_the_higher_one_cannot_use():
    desk = Desk(capacity=Capacity(1, models=frozenset("ab")))
    desk.send(events.SetCapacity("spare", Capacity(1, models=frozenset("b"))))
    for _ in range(40):
        desk.submit("chat", queue_key="a", service_class=INTERACTIVE)
    for _ in range(10):
        job = desk.submit("elsewhere", queue_key="b", service_class=BATCH)
        desk.wait(1)
        desk.finish(job)
    desk.send(events.RemoveBackend("spare"))
    desk.submit("batch", queue_key="b", service_class=BATCH)
    assert desk.drain()[10:].index("batch") < 22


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
