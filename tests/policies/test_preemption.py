import math
import random
from dataclasses import replace

import pytest

from policies import events
from policies.config import DEFAULT_CLASSES, PauseConfig
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.estimates.length import Length, default_length
from policies.job import Interruption, Phase, Progress, Quota, ServiceClass
from policies.ordering import POLICIES, Fifo
from policies.queue_key import DEFAULT_QUEUE
from policies.simulation import workload
from policies.simulation.simulator import simulate
from policies.simulation.slot_engine import EngineSpec
from tests.policies.driving import BATCH, INTERACTIVE, STANDARD, TOKENS_PER_S, PausingDesk, patient, request

CONFIG = PauseConfig()


def stream(tokens=40, how=Interruption.PAUSE):
    return Progress(tokens, how)


@pytest.mark.parametrize(
    ("running", "waiting", "paused"),
    [
        ({}, {}, True),
        ({}, {"seconds": 15}, False),
        ({}, {"seconds": 15, "service_class": INTERACTIVE}, True),
        ({}, {"service_class": BATCH}, False),
        ({"progress": stream(tokens=0)}, {}, False),
        ({"progress": stream(how=Interruption.NONE)}, {}, False),
        (
            {"progress": stream(tokens=790), "length": default_length(800)},
            {"service_class": INTERACTIVE},
            False,
        ),
        ({"prompt_tokens": 10_000}, {}, False),
        ({"deadline_s": 20}, {}, False),
        ({"seconds": 200}, {"seconds": 40}, False),
    ],
    ids=[
        "short",
        "as long",
        "higher",
        "lower",
        "in prefill",
        "unsafe",
        "nearly done",
        "dear",
        "would miss its deadline",
        "past the bound",
    ],
)
def test_who_is_paused(running, waiting, paused):
    desk = PausingDesk()
    long = desk.job("long", running.pop("seconds", 20), progress=stream())
    for field, value in running.items():
        setattr(long, field, value)
    desk.note(desk.scheduler.handle(events.Submit(long), 0))
    desk.submit("waiter", **waiting)
    assert bool(desk.stops) is paused


@pytest.mark.parametrize(
    ("tokens", "unkept_s", "paused"),
    [(40, 0.5, True), (0, 0.5, True), (40, 15, False)],
    ids=["a call just begun", "and no words before it", "a call that would be dear to write again"],
)
def test_the_tool_call_that_a_pause_would_lose_is_part_of_its_price(tokens, unkept_s, paused):
    desk = PausingDesk()
    desk.submit("long", 20, progress=Progress(tokens, Interruption.PAUSE, unkept_since_s=-unkept_s))
    desk.submit("waiter", service_class=INTERACTIVE)
    assert bool(desk.stops) is paused


def test_an_answer_that_is_paused_again_in_a_silent_call_keeps_the_length_that_it_had():
    desk = PausingDesk()
    long = desk.submit("long", 200, progress=stream(tokens=400))
    for _ in range(2):
        waiter = desk.submit("waiter", service_class=INTERACTIVE)
        desk.stop()
        assert long.state.resumed_tokens == long.prompt_tokens + 400
        desk.finish(waiter)
        long.progress.tokens, long.progress.unkept_since_s = 0, desk.now_s - 0.5


def resize(desk, job, seconds):
    job.length = workload.exactly(seconds * TOKENS_PER_S)
    desk.send(events.Resize(job))


@pytest.mark.parametrize(("ran_s", "paused"), [(100, True), (1900, False)])
def test_an_answer_that_started_before_its_forecast_ages_by_that_forecast(ran_s, paused):
    desk = PausingDesk()
    desk.send(events.TryStart(long := desk.job("long", 5, progress=stream())))
    resize(desk, long, 300)
    desk.wait(ran_s)
    desk.submit("short")
    assert bool(desk.stops) is paused


def test_an_answer_that_is_sent_back_waits_in_the_place_of_its_latest_size():
    desk = PausingDesk()
    desk.send(events.TryStart(long := desk.job("long", 1)))
    resize(desk, long, 300)
    desk.submit("middling", 20)
    desk.send(events.Requeue(long))
    assert desk.started == ["long", "middling"]


@pytest.mark.parametrize("how", ["promoted", "overdue", "in its turn"])
def test_a_longer_forecast_does_not_undo_a_promotion_or_the_bound_on_a_wait(how):
    desk = PausingDesk()
    earlier = desk.submit("earlier", 30)
    long = desk.submit("long", 2, progress=stream(), gives_up_s=10 if how == "overdue" else math.inf)
    if how == "promoted":
        desk.send(events.Promote(long))
    desk.wait(30)
    desk.finish(earlier)
    resize(desk, long, 300)
    desk.submit("short")
    assert bool(desk.stops) is (how == "in its turn")


def test_a_late_answer_still_yields_after_a_shorter_forecast():
    desk = PausingDesk()
    late = desk.submit("late", 300, progress=stream())
    late.state.late = True
    resize(desk, late, 20)
    desk.wait(200)
    desk.submit("short")
    assert desk.stops == [late]


def test_fifo_never_pauses():
    desk = PausingDesk(Fifo)
    desk.submit("long", 20, progress=stream())
    desk.submit("short", service_class=INTERACTIVE)
    assert desk.stops == []


def test_a_paused_job_lets_short_ones_by_and_goes_before_long_ones():
    desk = PausingDesk()
    long = desk.submit("long", 20, progress=stream())
    desk.submit("short")
    desk.stop()
    desk.submit("another long", 19)
    desk.submit("another short")
    assert next(desk.view.waiting(0))[:2] == (long, 0)
    assert desk.drain() == ["long", "short", "another short", "long", "another long"]


def test_it_is_looked_at_again_after_the_first_token():
    desk, progress = PausingDesk(), stream(tokens=0)
    desk.submit("long", 20, progress=progress)
    desk.submit("short")
    progress.tokens = 1
    desk.wait(0.5)
    assert desk.stops


@pytest.mark.parametrize(("delivered", "paused"), [(5, False), (100, True)])
def test_a_reader_is_paused_only_with_enough_to_read(delivered, paused):
    desk = PausingDesk()
    desk.submit("long", 60, progress=stream(delivered), service_class=INTERACTIVE)
    desk.submit("short", 5, service_class=INTERACTIVE)
    assert bool(desk.stops) is paused


def test_when_its_time_is_up_it_pauses_whatever_took_its_place():
    desk = PausingDesk()
    long = desk.submit("long", 20, progress=stream())
    wrong = desk.job("forecast short", progress=stream(tokens=0))
    desk.note(desk.scheduler.handle(events.Submit(wrong), 0))
    desk.stop()
    wrong.progress.tokens = 1200
    desk.wait(CONFIG.max_paused_s)
    desk.stop()
    assert (long.state.phase, wrong.state.phase) == (Phase.RUNNING, Phase.PAUSED)
    assert long.state.paused_s <= CONFIG.max_paused_s


def test_the_price_of_resuming_is_learned():
    def pauses_a_long_prompt(resume_s):
        desk = PausingDesk()
        first = desk.submit("first", 20, prompt_tokens=1000, progress=stream())
        desk.submit("short")
        desk.stop()
        desk.finish(next(desk.scheduler.pool.running()))
        desk.finish(first, Served(1040, 1, prefill_s=resume_s, whole=False))
        desk.submit("second", 20, prompt_tokens=20_000, progress=stream())
        desk.submit("short")
        return bool(desk.stops)

    assert (pauses_a_long_prompt(0.01), pauses_a_long_prompt(1.0)) == (True, False)


@pytest.mark.parametrize(
    ("running", "waiting", "restarted"),
    [(BATCH, INTERACTIVE, True), (BATCH, STANDARD, False), (STANDARD, INTERACTIVE, False)],
)
def test_only_batch_is_restarted_and_only_for_interactive(running, waiting, restarted):
    desk = PausingDesk()
    desk.submit("long", 20, progress=stream(0, Interruption.RESTART), service_class=running)
    desk.wait(1)
    desk.submit("short", service_class=waiting)
    assert bool(desk.stops) is restarted


@pytest.mark.parametrize("deadline_s", [None, 1e9])
def test_a_request_that_the_queue_might_refuse_is_not_restarted(deadline_s):
    max_wait_s = 60
    desk = PausingDesk(
        classes=DEFAULT_CLASSES | {BATCH: replace(DEFAULT_CLASSES[BATCH], max_wait_s=max_wait_s)}
    )
    progress = stream(0, Interruption.RESTART)
    desk.submit("long", 2 * max_wait_s, progress=progress, service_class=BATCH, deadline_s=deadline_s)
    desk.wait(1 if deadline_s else max_wait_s)
    desk.submit("short", service_class=INTERACTIVE)
    assert desk.stops == []


def test_an_answer_that_may_end_soon_has_an_index_below_its_remainder():
    length = Length(20, 60, 2000, 600)
    assert length.index(30) < length.remaining(30) / 3


@pytest.mark.parametrize("policy", POLICIES.values())
def test_bounds_hold_in_random_traffic(policy):
    rng, spec = random.Random(3), EngineSpec(slots=2)
    requests = [
        request(
            rng.choice((5, 40, 600)), service_class=rng.choice(list(ServiceClass)), tenant=rng.choice("ab")
        )
        for _ in range(400)
    ]
    rows = simulate(workload.as_poisson(requests, 0.9, spec, 0), spec, patient(policy, pausing=CONFIG)).rows
    assert [row.output_tokens for row in rows] == [each.output_tokens for each in requests]
    assert max(row.pauses for row in rows) in ((0,) if policy is Fifo else range(1, CONFIG.max_pauses + 1))
    # An answer that cannot be paused in turn is waited for.
    assert max(row.paused_s for row in rows) <= CONFIG.max_paused_s + max(row.backend_s for row in rows)


def test_slots_and_limits_hold_whatever_the_driver_does_with_a_stop():
    rng, desk, live = random.Random(0), PausingDesk(capacity=Capacity(2)), []
    steps_with_a_pause = 0
    quota = {"a": Quota(), "b": Quota(max_running=1)}
    for _ in range(6000):
        desk.wait(rng.expovariate(1))
        desk.stops = [job for job in desk.stops if job.state.phase is Phase.RUNNING]
        action = rng.random()
        if desk.stops and action < 0.5:
            desk.stop()
        elif desk.stops and action < 0.6:
            desk.send(events.KeepRunning(desk.stops.pop()))
        elif live and action > 1 - len(live) / 8:
            desk.finish(live.pop(rng.randrange(len(live))))
        else:
            tenant, how = rng.choice("aab"), rng.choice(list(Interruption))
            fields = {
                "tenant": tenant,
                "quota": quota[tenant],
                "service_class": rng.choice(list(ServiceClass)),
            }
            live.append(desk.submit("job", rng.choice((1, 25)), progress=stream(how=how), **fields))
        running = [job for job in live if job.state.phase is Phase.RUNNING]
        assert set(running) == set(desk.scheduler.pool.running())
        assert len(running) == 2 or not any(job.state.phase is Phase.PAUSED for job in live)
        assert len(running) <= 2
        assert sum(job.tenant == "b" for job in running) <= 1
        steps_with_a_pause += any(job.state.phase is Phase.PAUSED for job in live)
    assert steps_with_a_pause > 50


def test_nothing_is_stopped_until_the_search_for_slots_has_found_no_more():
    desk = PausingDesk(capacity=Capacity(1, found_full=frozenset()))
    long = desk.submit("long", 20, progress=stream())
    desk.submit("short")
    assert desk.stops == []
    desk.send(events.SetCapacity("gpu", Capacity(1, found_full=frozenset({DEFAULT_QUEUE}))))
    assert desk.stops == [long]
