import random
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest

from policies.endpoints.capacity import Capacity
from policies.job import Outcome
from policies.ordering import Deadline, Fair, Fifo
from policies.simulation import arrivals
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.workload import closed_loops
from tests.policies.driving import INTERACTIVE, OLLAMA, Desk, ended_s, patient, request, started_s


def alternating(model_queues, count=40, **fields):
    return [request(queue_key=model_queues[number % len(model_queues)], **fields) for number in range(count)]


def ollama_desk(policy=Fair, slots=1, **config):
    desk = Desk(policy, Capacity(slots, per_model=True, installed=frozenset("ab")), **config)
    desk.observe("a")
    return desk


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("model_queues", [("a", "b"), ("a 2048", "a 8192")], ids=["models", "variants"])
def test_forty_alternating_requests_cause_at_most_four_loads(model_queues, slots):
    assert simulate(alternating(model_queues), replace(OLLAMA, slots=slots), patient()).loads <= 4


def test_fifo_swaps_whenever_arrivals_alternate():
    assert simulate(alternating("ab"), OLLAMA, patient(Fifo)).loads == 40


def test_three_models_each_load_at_most_twice():
    assert simulate(alternating("abc", 60), OLLAMA, patient()).loads <= 6


def test_models_that_fit_together_run_side_by_side():
    spec = replace(OLLAMA, max_resident_models=2)
    result, direct = simulate(alternating("ab"), spec, patient()), simulate_direct(alternating("ab"), spec)
    assert result.loads == 2
    assert max(map(ended_s, result.rows)) == pytest.approx(max(map(ended_s, direct.rows)), abs=0.5)


@pytest.mark.parametrize("others", ["b", "bc"])
def test_a_busy_model_keeps_the_others_waiting_only_so_long(others):
    introductions = [
        request(queue_key=queue_key, arrival_s=20 * turn) for turn, queue_key in enumerate("abcab" + "cba")
    ]
    flood = [request(queue_key="a", arrival_s=200)] * 200
    waiters = [request(queue_key=queue_key, arrival_s=210) for queue_key in others]
    rows = simulate(introductions + flood + waiters, OLLAMA, patient(max_warm_wait_s=30)).rows
    for row in rows[-len(others) :]:
        assert 30 <= row.queue_s <= len(others) * (30 + OLLAMA.load_s + 2.1)


def at_random(models, per_s, count, seed, **fields):
    rng, times_s = random.Random(seed), arrivals.poisson(per_s, seed)
    return [request(queue_key=rng.choice(models), arrival_s=next(times_s), **fields) for _ in range(count)]


@pytest.mark.parametrize(
    ("models", "room", "slots", "per_s", "output_tokens"),
    [
        pytest.param("ab", 1, 1, 0.3, 10, id="short gaps by chance"),
        pytest.param("abc", 2, 1, 0.7, 50, id="room for two of three"),
        pytest.param("ab", 1, 4, 1.0, 200, id="overload"),
        pytest.param("abcdefgh", 3, 1, 0.5, 100, id="many models"),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_taking_turns_is_no_worse_than_going_direct(models, room, slots, per_s, output_tokens, seed):
    requests = at_random(models, per_s, 300, seed, output_tokens=output_tokens)
    spec = replace(OLLAMA, max_resident_models=room, slots=slots)
    ours, direct = simulate(requests, spec, patient()).rows, simulate_direct(requests, spec).rows
    assert max(map(ended_s, direct)) / max(map(ended_s, ours)) > 0.97
    assert fmean(row.latency_s for row in ours) < 1.05 * fmean(row.latency_s for row in direct)
    assert max(row.queue_s for row in ours) < 3 * max(row.latency_s for row in direct)


def test_learning_what_fits_costs_about_one_load_for_each_model():
    spec = replace(OLLAMA, max_resident_models=2)
    assert simulate(alternating("abcdefghij", 100), spec, patient()).loads < 25


def test_loads_that_fit_follow_one_another_without_waiting_to_be_seen():
    requests = alternating([f"m{number}" for number in range(300)], 300, output_tokens=8)
    spec = replace(OLLAMA, max_resident_models=8, load_s=0.02)
    ours, direct = simulate(requests, spec, patient()).rows, simulate_direct(requests, spec).rows
    assert max(map(ended_s, ours)) < max(map(ended_s, direct)) + 1  # it must first learn how many fit


def test_a_small_model_is_tried_beside_one_that_has_evicted_another():
    desk = Desk(capacity=Capacity(1, per_model=True, installed=frozenset(["big", "huge", "small"])))
    desk.observe("huge")
    desk.submit("running", queue_key="big")
    desk.observe("big")
    desk.submit("huge", queue_key="huge")
    desk.submit("small", queue_key="small")
    assert desk.started == ["running", "small"]


def test_a_load_does_not_hold_back_a_model_that_stays():
    desk = Desk(capacity=Capacity(1, per_model=True, installed=frozenset("abc")))
    desk.observe("a", "b")
    desk.submit("loads c", queue_key="c")
    desk.observe("a")
    desk.submit("evicted", queue_key="b")
    desk.submit("stays", queue_key="a")
    assert desk.started == ["loads c", "stays"]


@pytest.mark.parametrize("load_s", [1, 4])
def test_a_turn_lasts_in_proportion_to_a_load(load_s):
    introductions = [request(queue_key=model, arrival_s=20 * turn) for turn, model in enumerate("ab" * 5)]
    requests = [*introductions, *[request(queue_key="b", arrival_s=200)] * 200]
    requests.append(request(queue_key="a", arrival_s=210))
    waiter = simulate(requests, replace(OLLAMA, load_s=load_s), patient()).rows[-1]
    assert waiter.queue_s / load_s == pytest.approx(50, rel=0.1)


def test_an_agent_keeps_an_idle_model_from_another_only_within_the_bound():
    requests = closed_loops([[request(queue_key=queue_key)] * 100 for queue_key in "ab"], think_s=0.2)
    ours, direct = simulate(requests, OLLAMA, patient()).rows, simulate_direct(requests, OLLAMA).rows
    assert max(row.queue_s - 6 * row.size_s for row in ours) < 3 * max(row.latency_s for row in direct)


def test_a_higher_class_takes_the_turn_at_once():
    requests = [
        *[request(queue_key="a 1")] * 20,
        request(queue_key="a 2", arrival_s=10, service_class=INTERACTIVE),
    ]
    assert simulate(requests, OLLAMA, patient()).rows[-1].queue_s < 2.1


def test_agents_on_two_models_do_not_swap_at_every_step():
    requests = closed_loops([[request(queue_key=queue_key)] * 20 for queue_key in "ab"], think_s=0.2)
    result, direct = simulate(requests, OLLAMA, patient()), simulate_direct(requests, OLLAMA)
    assert direct.loads == 40
    assert result.loads <= 6
    assert max(map(ended_s, result.rows)) < 0.5 * max(map(ended_s, direct.rows))


def test_a_model_is_not_kept_for_a_client_that_comes_back_slowly():
    requests = closed_loops([[request(queue_key=queue_key)] * 5 for queue_key in "ab"], think_s=6)
    rows = sorted(simulate(requests, OLLAMA, patient()).rows, key=started_s)[2:]
    for before, row in pairwise(rows):
        assert started_s(row) == pytest.approx(max(ended_s(before), row.arrival_s))


def test_a_load_that_was_cancelled_does_not_show_that_two_models_fit():
    desk = ollama_desk()
    desk.finish(desk.submit("cancelled", queue_key="b"))
    desk.observe("a")
    desk.submit("loads b", queue_key="b")
    desk.submit("would bring a back", queue_key="a")
    assert desk.started == ["cancelled", "loads b"]


def test_a_queue_held_back_for_a_refused_job_goes_on():
    desk = ollama_desk(Deadline, slots=2, max_warm_wait_s=60)
    desk.submit("running", 100, queue_key="a")
    desk.submit("challenger", queue_key="a wide", deadline_s=200)
    desk.wait(61)
    desk.submit("held back", queue_key="a")
    assert desk.started == ["running"]
    desk.wait(140)
    assert desk.outcomes == {"challenger": Outcome.DEADLINE_MISSED}
    assert desk.started == ["running", "held back"]


def test_a_model_that_is_not_installed_waits_for_nothing():
    desk = ollama_desk()
    desk.submit("loading", queue_key="b")
    desk.submit("unknown", queue_key="typo")
    assert desk.started == ["loading", "unknown"]


def test_a_busy_model_that_never_shows_as_loaded_starves_nobody():
    desk = ollama_desk()
    flood = [desk.submit(f"b{number}", 10, queue_key="b") for number in range(20)]
    desk.submit("waiter", queue_key="a")
    for job in flood[:7]:
        desk.wait(10)
        desk.finish(job)
        desk.observe("a")
    assert "waiter" in desk.started


def test_two_busy_models_that_no_longer_fit_together_stop_swapping():
    desk = ollama_desk()
    jobs = {
        f"{queue_key}{n}": desk.submit(f"{queue_key}{n}", queue_key=queue_key)
        for n in range(3)
        for queue_key in "ab"
    }
    desk.observe("a", "b")
    desk.observe("a")
    desk.finish(jobs["b0"])
    desk.observe("b")
    desk.finish(jobs["a0"])
    desk.finish(jobs["b1"])
    assert desk.started == ["a0", "b0", "b1", "a1"]


def test_a_request_overtaken_by_a_load_takes_the_turn_back_for_its_model():
    desk = ollama_desk()
    overtaken, loader, *_ = [
        desk.submit(f"{queue_key}{n}", queue_key=queue_key) for n in range(2) for queue_key in "ab"
    ]
    desk.observe("b")
    desk.finish(loader)
    desk.finish(overtaken)
    assert desk.started == ["a0", "b0", "a1"]
