"""A higher class is passed only by a floor's one request, and a floor that is first in line hides nobody."""

from dataclasses import replace

import pytest

from policies.config import DEFAULT_CLASSES
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.job import Interruption, Progress
from policies.simulation.simulator import simulate
from policies.simulation.slot_engine import EngineSpec
from tests.policies.driving import (
    AGENT,
    BATCH,
    INTERACTIVE,
    STANDARD,
    Desk,
    PausingDesk,
    patient,
    request,
    shares,
)


def beside_scripts(desk, service_class, seconds=100, script_s=1.0, script=None, **fields):
    """Starts a request so long that the scripts, which wait behind it, earn several turns."""
    before = desk.submit("before", queue_key=fields.get("queue_key", ""))
    for _ in range(3):
        desk.submit("script", script_s, service_class=BATCH, **script or {})
    job = desk.submit("long", seconds, service_class=service_class, **fields)
    desk.finish(before)
    assert desk.started == ["before", "long"]
    desk.started.clear()
    return job


def chat(desk, **fields):
    return desk.submit("chat", service_class=INTERACTIVE, **fields)


def test_a_floor_passes_with_one_request_at_a_time():
    desk = Desk()
    beside_scripts(desk, INTERACTIVE)
    chat(desk)
    chat(desk)
    assert desk.drain() == ["script", "chat", "script", "chat", "script"]


def test_time_earned_behind_agents_is_spent_on_them_and_not_on_chats():
    desk = Desk()
    beside_scripts(desk, AGENT)
    desk.submit("step", service_class=AGENT)
    chat(desk)
    chat(desk)
    assert desk.drain()[:4] == ["chat", "chat", "script", "step"]


LONG_STEP = {"service_class": AGENT, "session": "agent", "prompt_tokens": 200_000}


def answer(desk, step):
    desk.finish(step, Served(step.prompt_tokens, 40, whole=False))


def test_a_step_that_is_kept_warm_does_not_pass_a_chat_behind_a_floor():
    desk = Desk(capacity=Capacity(1, per_model=True))
    answer(desk, desk.submit("step", **LONG_STEP))
    step = desk.submit("step", **LONG_STEP)
    desk.submit("script", service_class=BATCH)
    desk.wait(40)
    answer(desk, step)
    step = desk.submit("step", **LONG_STEP)
    assert desk.started == ["step"] * 3  # though the script has earned a turn
    chat(desk)
    answer(desk, step)
    desk.submit("step", **LONG_STEP)
    assert desk.started[3:] == ["chat"]


def test_a_slot_is_not_kept_for_a_step_while_a_chat_waits_behind_a_floor():
    desk = Desk(capacity=Capacity(2, per_model=True))
    answer(desk, desk.submit("step", **LONG_STEP))
    step = desk.submit("step", **LONG_STEP)
    desk.started.clear()
    beside_scripts(desk, INTERACTIVE)
    chat(desk)
    answer(desk, step)
    assert desk.started == ["chat"]


def test_a_floors_request_that_is_restarted_for_a_chat_does_not_run_again_before_it():
    desk = PausingDesk()
    script = {"progress": Progress(0, Interruption.RESTART)}
    long = beside_scripts(desk, INTERACTIVE, 400, script_s=5, script=script)
    chat(desk)
    desk.wait(400)
    desk.finish(long)
    desk.wait(0.3)
    desk.stop()
    assert desk.started == ["script", "chat"]


def test_a_floor_does_not_take_the_slot_that_a_restart_has_freed():
    desk = PausingDesk(capacity=Capacity(2))
    desk.submit("victim", 1000, service_class=BATCH, progress=(progress := Progress()))
    desk.started.clear()
    beside_scripts(desk, INTERACTIVE)
    progress.interruption = Interruption.RESTART
    desk.wait(1)
    chat(desk)
    assert [each.id for each in desk.stops] == ["victim"]
    desk.stop()
    assert desk.started == ["chat"]


@pytest.mark.parametrize("running", [INTERACTIVE, AGENT])
def test_an_answer_is_paused_for_a_chat_behind_a_floor_and_the_chat_gets_the_slot(running):
    desk = PausingDesk()
    long = beside_scripts(desk, running, progress=Progress(40, Interruption.PAUSE))
    chat(desk)
    assert desk.stops == [long]
    desk.stop()
    assert desk.started == ["chat"]


def test_a_chat_behind_a_floor_takes_the_memory_from_a_lower_class():
    one_fits = Capacity(1, per_model=True, one_model_at_a_time=True, installed=frozenset("ab"))
    desk = Desk(capacity=one_fits)
    desk.observe("a")
    long = beside_scripts(desk, INTERACTIVE, 30, queue_key="a", script={"queue_key": "b"})
    desk.submit("step", queue_key="a", service_class=AGENT)
    chat(desk, queue_key="b")
    desk.wait(30)
    desk.finish(long)
    assert desk.started == ["script"]


def test_a_floor_holds_behind_a_class_with_none_while_chats_run_on_another_model():
    classes = {**DEFAULT_CLASSES, STANDARD: replace(DEFAULT_CLASSES[STANDARD], floor=0.0)}
    requests = [request(queue_key="a", service_class=INTERACTIVE)] * 600
    requests += [request(queue_key="b", service_class=each) for each in (STANDARD, BATCH)] * 100
    rows = simulate(requests, EngineSpec(), patient(classes=classes)).rows
    assert shares(rows, "service_class", until_s=500)[BATCH] == pytest.approx(0.05, abs=0.01)


def test_a_floor_with_many_short_requests_does_not_starve_another():
    requests = [request(500, service_class=INTERACTIVE)] * 120
    requests += [request(5, service_class=STANDARD)] * 200 + [request(200, service_class=BATCH)] * 50
    rows = simulate(requests, EngineSpec(), patient()).rows
    assert shares(rows, "service_class", until_s=1000)[BATCH] == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize(
    "due",
    [{INTERACTIVE: 0.75, AGENT: 0.1, STANDARD: 0.1, BATCH: 0.05}, {AGENT: 0.85, STANDARD: 0.1, BATCH: 0.05}],
)
def test_every_floor_gets_its_share_in_any_number_of_slots(slots, due):
    requests = [request(service_class=each) for each in due] * 500 * slots
    rows = simulate(requests, EngineSpec(slots=slots, batch_slowdown=0), patient()).rows
    assert shares(rows, "service_class", until_s=1000) == pytest.approx(due, abs=0.01)
