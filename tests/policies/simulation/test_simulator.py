import random
import statistics

import pytest

from policies.ordering import Deadline, Fifo, ShortestFirst
from policies.simulation import simulator
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import (
    as_poisson,
    at_load,
    closed_loops,
    exactly,
    offered_load,
    with_true_lengths,
)
from sidecar.engines.base import UNKNOWN_SLOTS
from tests.policies.driving import ended_s, patient, request

SPEC = EngineSpec(prefill_tokens_per_s=100, decode_tokens_per_s=10)


def varied(count):
    rng = random.Random(0)
    return [request(rng.randint(1, 60), rng.randint(1, 200)) for _ in range(count)]


def test_times_are_those_worked_out_by_hand():
    requests = [request(21, 100), request(51, 100, arrival_s=1), request(0, 50, arrival_s=2)]
    rows = simulate(requests, SPEC, patient(ShortestFirst)).rows
    assert [(row.queue_s, row.ttft_s, row.latency_s) for row in rows] == [
        pytest.approx((0, 1, 3)),
        pytest.approx((2.5, 3.5, 8.5)),
        pytest.approx((1, None, 1.5)),
    ]


@pytest.mark.slow
def test_the_mean_wait_under_fifo_is_what_queueing_theory_gives():
    rows = simulate(as_poisson(varied(10_000), 0.5, SPEC, seed=0), SPEC, patient(Fifo)).rows
    mean_s = statistics.fmean(row.backend_s for row in rows)
    pollaczek_khinchine_s = statistics.fmean(row.backend_s**2 for row in rows) / (2 * mean_s)
    assert statistics.fmean(row.queue_s for row in rows) == pytest.approx(pollaczek_khinchine_s, rel=0.1)


@pytest.mark.parametrize("slots", [1, 8])
def test_fifo_through_the_scheduler_is_the_engine_by_itself(slots):
    spec = EngineSpec(slots=slots)
    requests = as_poisson(varied(300), 1.2, spec, seed=0)
    ours, direct = simulate(requests, spec, patient(Fifo)).rows, simulate_direct(requests, spec).rows
    assert [row.latency_s for row in ours] == pytest.approx([row.latency_s for row in direct])


def test_the_scheduler_sees_forecasts_and_an_oracle_the_truth():
    requests = [request(), request(500, length=exactly(5)), request(5, length=exactly(500))]
    _, long, short = simulate(requests, SPEC, patient()).rows
    assert ended_s(long) < ended_s(short)
    _, long, short = simulate(with_true_lengths(requests), SPEC, patient()).rows
    assert ended_s(short) < ended_s(long)


def test_a_closed_loop_waits_for_each_ending_even_a_refusal():
    steps = [request(11, 100), request(deadline_s=0.1), request()]
    rows = simulate([*closed_loops([steps], think_s=3), request(arrival_s=4)], SPEC, patient(Deadline)).rows
    assert [row.arrival_s for row in rows[:3]] == pytest.approx([0, 5, 8])
    assert [row.error for row in rows[:3]] == [None, "deadline_missed", None]


def test_a_request_that_can_never_arrive_is_an_error():
    with pytest.raises(RuntimeError, match="1 requests would never end"):
        simulate([request(), request(follows=1)], SPEC, patient())


@pytest.mark.parametrize("slots", [1, 8])
def test_load_is_work_over_what_the_engine_can_do(slots):
    spec = EngineSpec(slots=slots)
    requests = at_load(as_poisson(varied(1000), 0.5, spec, seed=0), 2.0, spec)
    assert offered_load(requests, spec) == pytest.approx(2)
    rows = simulate_direct(requests, spec).rows
    assert max(map(ended_s, rows)) == pytest.approx(2 * requests[-1].arrival_s, rel=0.03)


def test_its_first_guess_of_a_batch_is_the_proxys():
    assert simulator._FIRST_GUESS_SLOTS == UNKNOWN_SLOTS
