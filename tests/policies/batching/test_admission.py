"""The real scheduler before the model of vLLM, told nothing but what a proxy would see."""

import random
import statistics
from dataclasses import replace

import pytest

from policies.config import DEFAULT_CLASSES, UNLIMITED
from policies.ordering import Fair, Fifo
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.simulator import simulate, simulate_direct
from tests.policies.driving import BATCH, INTERACTIVE, STANDARD, ended_s, patient, request


def stream(count, per_s, prompt_tokens=(50, 400), output_tokens=(20, 200), **fields):
    rng, at_s, requests = random.Random(1), 0.0, []
    for _ in range(count):
        at_s += rng.expovariate(per_s)
        sizes = rng.randint(*output_tokens), rng.randint(*prompt_tokens)
        requests.append(request(*sizes, arrival_s=at_s, **fields))
    return requests


def with_targets(policy=Fair, **targets):
    standard = replace(UNLIMITED.classes[STANDARD], **targets)
    return patient(policy, classes={**UNLIMITED.classes, STANDARD: standard})


def makespan_s(result):
    return max(map(ended_s, result.rows))


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("metrics", [True, False])
def test_nothing_waits_while_everything_fits(streams, metrics):
    rows = simulate(stream(600, 60, streams=streams), BatchingSpec(), patient(), metrics=metrics).rows
    assert max(row.queue_s for row in rows) == 0


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("metrics", [True, False])
@pytest.mark.slow
def test_the_queue_stays_here_and_the_engine_stays_full(streams, metrics):
    spec = BatchingSpec(max_running=8)
    requests = stream(2500, 12, streams=streams)
    ours, direct = simulate(requests, spec, patient(), metrics=metrics), simulate_direct(requests, spec)
    later = [row for row in ours.rows if row.arrival_s > 120]
    in_engine_s = statistics.fmean(row.ttft_s - row.queue_s for row in later)
    assert in_engine_s < 0.2 * statistics.fmean(row.queue_s for row in later)
    assert makespan_s(ours) < 1.08 * makespan_s(direct)


def test_the_limit_grows_past_its_first_guess():
    spec, requests = BatchingSpec(max_running=1024), stream(900, 1e4, (10, 20), (400, 500))
    assert max(row.queue_s for row in simulate(requests, spec, patient()).rows) < 5


def test_forecast_footprints_spare_the_engine_its_preemptions():
    spec, requests = BatchingSpec(kv_tokens=30_000), stream(400, 100, (100, 300), (200, 1200))
    ours, direct = simulate(requests, spec, patient()), simulate_direct(requests, spec)
    assert ours.preemptions < direct.preemptions / 3
    assert makespan_s(ours) < 1.15 * makespan_s(direct)


def test_a_shared_prefix_is_not_counted_for_each_request():
    requests = stream(60, 20, (5200, 5300), (900, 1000), blocks=range(10))
    rows = simulate(requests, BatchingSpec(kv_tokens=100_000), with_targets(token_s=1.0)).rows
    assert sum(row.prompt_tokens for row in rows) > 300_000
    assert max(row.queue_s for row in rows) < 1


def test_a_request_larger_than_the_headroom_allows_still_runs():
    requests = [*stream(50, 50), request(10, 9_900, arrival_s=0.1)]
    assert not any(row.error for row in simulate(requests, BatchingSpec(kv_tokens=10_000), patient()).rows)


def test_a_flood_leaves_room_for_interactive_requests():
    # Finding the limit takes the headroom for a moment, so these come after that.
    flood = stream(1500, 300, output_tokens=(400, 800), service_class=BATCH)
    chat = [request(50, arrival_s=at_s, service_class=INTERACTIVE) for at_s in range(10, 20)]
    rows = simulate([*chat, *flood], BatchingSpec(), patient()).rows
    assert statistics.median(row.queue_s for row in rows[:10]) == 0
    assert max(row.ttft_s for row in rows[:10]) < 1
    assert max(row.queue_s for row in rows) > 10


def test_a_small_batch_keeps_no_place_idle():
    spec, requests = BatchingSpec(max_running=2), [request(5, service_class=INTERACTIVE), *stream(400, 3)]
    assert makespan_s(simulate(requests, spec, patient())) < 1.05 * makespan_s(
        simulate_direct(requests, spec)
    )


def test_a_ceiling_that_long_prompts_met_does_not_outlive_them():
    long = stream(150, 0.7, (40_000, 60_000), (5, 20))
    short = [replace(each, arrival_s=each.arrival_s + long[-1].arrival_s + 40) for each in stream(1000, 50)]
    rows = simulate([*long, *short], BatchingSpec(), patient()).rows
    assert statistics.median(row.queue_s for row in rows[150:]) < 30


def test_the_per_token_target_holds_under_overload():
    def typical_token_s(policy):
        rows = simulate(stream(500, 100, (1000, 2000), (200, 300)), BatchingSpec(), policy).rows
        return statistics.median((row.latency_s - row.ttft_s) / (row.output_tokens - 1) for row in rows)

    assert typical_token_s(with_targets(token_s=0.025)) < 0.025 < typical_token_s(patient())


def test_a_target_that_the_engine_can_never_meet_holds_nothing_back():
    requests = stream(300, 60)
    rows = simulate(requests, BatchingSpec(), with_targets(token_s=0.004)).rows
    assert max(row.queue_s for row in rows if row.arrival_s > 1) == 0


@pytest.mark.slow
def test_late_requests_yield_to_those_that_can_still_be_on_time():
    def on_time(policy):
        rows = simulate(stream(2000, 50, (1000, 1000), (50, 50)), BatchingSpec(), policy).rows
        assert not any(row.error for row in rows)
        return statistics.fmean(row.ttft_s <= 2 for row in rows)

    assert on_time(with_targets(ttft_s=2.0)) > 0.7
    assert on_time(with_targets(Fifo, ttft_s=2.0)) < 0.3


def test_yielding_ends_at_the_longest_wait():
    standard = replace(DEFAULT_CLASSES[STANDARD], ttft_s=1.0, max_wait_s=5.0)
    policy = patient(classes={**DEFAULT_CLASSES, STANDARD: standard})
    rows = simulate(stream(1500, 60, (1000, 1000), (50, 50)), BatchingSpec(), policy).rows
    assert {row.error for row in rows} == {None, "waited_too_long"}
    assert max(row.queue_s for row in rows) == pytest.approx(5.0)
