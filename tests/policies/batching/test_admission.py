"""The real scheduler before the model of vLLM, told nothing but what a proxy would see."""

import random
import statistics
from dataclasses import replace
from functools import partial

import pytest

from policies.config import DEFAULT_CLASSES, UNLIMITED, PauseConfig
from policies.ordering import Fair, Fifo
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.workload import closed_loops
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


@pytest.mark.parametrize(("streams", "metrics"), [(True, True), (False, True), (True, False)])
@pytest.mark.slow
def test_the_queue_stays_here_and_the_engine_stays_full(streams, metrics):
    spec = BatchingSpec(max_running=8)
    requests = stream(2500, 12, streams=streams)
    ours, direct = simulate(requests, spec, patient(), metrics=metrics), simulate_direct(requests, spec)
    later = [row for row in ours.rows if row.arrival_s > 120]
    in_engine_s = statistics.fmean(row.ttft_s - row.queue_s for row in later)
    assert in_engine_s < 0.2 * statistics.fmean(row.queue_s for row in later)
    assert makespan_s(ours) < 1.03 * makespan_s(direct)


def test_the_limit_grows_past_its_first_guess():
    spec, requests = BatchingSpec(max_running=1024), stream(900, 1e4, (10, 20), (400, 500))
    assert max(row.queue_s for row in simulate(requests, spec, patient()).rows) < 5


def test_with_no_metrics_and_no_streams_there_is_no_evidence_so_nothing_is_held():
    rows = simulate(
        stream(500, 12, streams=False), BatchingSpec(max_running=8), patient(), metrics=False
    ).rows
    assert max(row.queue_s for row in rows) == 0


def test_an_engine_whose_memory_is_full_stays_full_and_its_queue_stays_here():
    spec, requests = BatchingSpec(kv_tokens=30_000), stream(800, 20, (100, 300), (200, 1200))
    ours, direct = simulate(requests, spec, patient()), simulate_direct(requests, spec)
    in_engine_s = statistics.fmean(row.ttft_s - row.queue_s for row in ours.rows)
    assert in_engine_s < 0.2 * statistics.fmean(row.ttft_s for row in direct.rows)
    assert makespan_s(ours) < 1.05 * makespan_s(direct)


def test_unstreamed_clients_that_share_a_long_system_prompt_lose_nothing():
    step = request(100, 8300, blocks=range(16), streams=False)
    requests, spec = closed_loops([[step] * 6] * 64), BatchingSpec(kv_tokens=100_000)
    assert makespan_s(simulate(requests, spec, patient())) < 1.03 * makespan_s(
        simulate_direct(requests, spec)
    )


def test_a_flood_of_long_prompts_does_not_all_reach_the_engine_before_its_first_reading():
    flood = [request(20, 4000, service_class=BATCH) for _ in range(200)]
    chat = request(20, arrival_s=0.1, service_class=INTERACTIVE)
    ours, direct = (
        run([chat, *flood], BatchingSpec()).rows[0].ttft_s
        for run in (partial(simulate, policy=patient()), simulate_direct)
    )
    assert ours < 1 < 10 < direct


def test_a_shared_prefix_is_not_counted_for_each_request():
    requests = stream(60, 20, (5200, 5300), (900, 1000), blocks=range(10))
    rows = simulate(requests, BatchingSpec(kv_tokens=100_000), patient()).rows
    assert sum(row.prompt_tokens for row in rows) > 300_000
    assert max(row.queue_s for row in rows) < 1


def test_a_request_as_large_as_the_whole_cache_still_runs():
    requests = [*stream(50, 50), request(10, 9_900, arrival_s=0.1)]
    assert not any(row.error for row in simulate(requests, BatchingSpec(kv_tokens=10_000), patient()).rows)


def test_interactive_requests_pass_a_flood():
    flood = stream(1500, 300, output_tokens=(400, 800), service_class=BATCH)
    chat = [request(50, arrival_s=at_s, service_class=INTERACTIVE) for at_s in range(10, 20)]
    rows = simulate([*chat, *flood], BatchingSpec(), patient()).rows
    assert max(row.ttft_s for row in rows[:10]) < DEFAULT_CLASSES[INTERACTIVE].ttft_s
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


def test_slow_tokens_hold_nothing_back():
    rows = simulate(stream(300, 60), BatchingSpec(), with_targets(token_s=0.004)).rows
    assert max(row.queue_s for row in rows) == 0


def test_a_pause_gives_its_seat_to_the_request_that_it_was_made_for():
    essays = [request(3000, arrival_s=each, service_class=BATCH) for each in range(6)]
    chat = request(20, arrival_s=25, service_class=INTERACTIVE)
    rows = simulate([chat, *essays], BatchingSpec(max_running=2), patient(pausing=PauseConfig())).rows
    assert rows[0].ttft_s < 2


@pytest.mark.parametrize("prompt_tokens", [8000, 16_000])
def test_a_pause_does_not_keep_the_limit_where_a_long_prefill_left_it(prompt_tokens):
    essays = [request(3000, arrival_s=each / 10, service_class=BATCH) for each in range(2)]
    documents = [request(300, prompt_tokens, arrival_s=10, service_class=INTERACTIVE)] * 2
    chats = [request(300, 100, arrival_s=10.3 + each * 0.3, service_class=INTERACTIVE) for each in range(40)]
    requests, spec = [*essays, *documents, *chats], BatchingSpec().scaled(0.25)
    ours = simulate(requests, spec, patient(pausing=PauseConfig())).rows
    direct = simulate_direct(requests, spec).rows
    assert any(row.paused_s for row in ours)
    assert sum(row.latency_s for row in ours) < 1.05 * sum(row.latency_s for row in direct)


@pytest.mark.slow
def test_late_requests_yield_to_those_that_can_still_be_on_time():
    requests = stream(2000, 50, (1000, 1000), (50, 50))
    direct = simulate_direct(requests, BatchingSpec()).rows

    def on_time(policy):
        rows = simulate(requests, BatchingSpec(), policy).rows
        assert not any(row.error for row in rows)
        # More could be on time if the late ones waited past their bound. Alone, one takes 0.5 s.
        assert all(
            row.queue_s <= 3 * twin.latency_s + 6 * 0.5 for row, twin in zip(rows, direct, strict=True)
        )
        return statistics.fmean(row.ttft_s <= 2 for row in rows)

    assert on_time(with_targets(ttft_s=2.0)) > 0.5
    assert on_time(with_targets(Fifo, ttft_s=2.0)) < 0.2


def test_yielding_ends_at_the_longest_wait():
    standard = replace(DEFAULT_CLASSES[STANDARD], ttft_s=1.0, max_wait_s=5.0)
    policy = patient(classes={**DEFAULT_CLASSES, STANDARD: standard})
    rows = simulate(stream(1500, 60, (1000, 1000), (50, 50)), BatchingSpec(), policy).rows
    assert {row.error for row in rows} == {None, "waited_too_long"}
    assert max(row.queue_s for row in rows) == pytest.approx(5.0)
