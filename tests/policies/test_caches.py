from dataclasses import replace

import pytest

from policies.config import PauseConfig
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.workload import closed_loops
from tests.policies.driving import AGENT, INTERACTIVE, OLLAMA, Desk, ended_s, patient, request

SPEC = replace(OLLAMA, load_s=0.0)


def agent(name, steps=12, prompt_tokens=20_000):
    return [request(60, prompt_tokens + 300 * step, session=name, tenant=name) for step in range(steps)]


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("think_s", [0.1, 2.0, 30.0])
def test_two_agents_and_some_chat_finish_no_later_than_directly(think_s, slots):
    chat = [request(arrival_s=15.0 * number) for number in range(1, 9)]
    requests, spec = closed_loops([agent("a"), agent("b")], think_s) + chat, replace(SPEC, slots=slots)
    ours, direct = simulate(requests, spec, patient()).rows, simulate_direct(requests, spec).rows
    assert max(map(ended_s, ours)) <= max(map(ended_s, direct)) + 1e-6


def test_quick_agents_mostly_find_their_caches():
    requests = closed_loops([agent("a"), agent("b")], think_s=0.1)
    rows = simulate(requests, SPEC, patient()).rows
    assert sum(row.backend_s < 2 for row in rows) >= 16
    assert all(row.backend_s > 10 for row in simulate_direct(requests, SPEC).rows)


def wait_behind_an_agent_s(steps, think_s=0.1, config=None, **fields):
    requests = [*closed_loops([steps], think_s), request(arrival_s=20, **fields)]
    return simulate(requests, SPEC, patient(**config or {})).rows[-1].queue_s


def test_others_wait_about_as_long_as_the_eviction_would_cost():
    assert 10 < wait_behind_an_agent_s(agent("a", 40)) < 20


def test_the_wait_for_a_cache_is_bounded():
    assert 4 <= wait_behind_an_agent_s(agent("a", 40), config={"max_warm_wait_s": 4}) < 5.5


def test_a_higher_class_does_not_wait_for_a_cache():
    assert wait_behind_an_agent_s(agent("a", 40), service_class=INTERACTIVE) < 1.5


def test_a_short_prompt_is_not_worth_a_wait():
    assert wait_behind_an_agent_s([request(60, 300, session="a")] * 40) < 1.5


def test_an_engine_that_keeps_nothing_cached_is_found_out():
    requests = [*closed_loops([agent("a", 20)], think_s=0.1), request(arrival_s=100)]
    rows = simulate(requests, replace(SPEC, prompt_cache=False), patient()).rows
    running = max((row for row in rows[:-1] if row.arrival_s < 100), key=ended_s)
    assert rows[-1].queue_s == pytest.approx(ended_s(running) - 100)


def test_a_paused_script_leaves_the_slot_to_an_agent_between_its_steps():
    steps = [replace(each, service_class=AGENT, calls_tool=True) for each in agent("a", 8, 6000)]
    scripts = [request(1000, arrival_s=1.0) for _ in range(4)]
    rows = simulate(closed_loops([steps], 0.1) + scripts, SPEC, patient(pausing=PauseConfig())).rows
    assert sum(row.pauses for row in rows) == 1
    assert [bool(row.cached_tokens) for row in rows[:8]] == [False, False, *[True] * 6]


def test_a_deep_queue_of_a_lower_class_does_not_evict_an_agent_at_every_step():
    steps = [replace(each, service_class=AGENT) for each in agent("a", 60, 6000)]
    rows = simulate(closed_loops([steps], 0.1) + [request()] * 200, SPEC, patient(max_warm_wait_s=20)).rows
    assert sum(bool(row.cached_tokens) for row in rows[30:60]) > 20
    assert sum(ended_s(row) < ended_s(rows[59]) for row in rows[60:]) > 4


def test_an_engine_that_may_save_displaced_prompts_is_found_not_to():
    requests = closed_loops([agent("a"), agent("b")], think_s=0.1)
    rows = simulate(requests, replace(SPEC, slots_per_model=False, max_resident_models=None), patient()).rows
    assert sum(bool(row.cached_tokens) for row in rows) >= 14


@pytest.mark.parametrize("think_s", [4.0, 8.0, 10.0])
def test_many_agents_with_slow_tools_keep_the_bound_and_lose_no_throughput(think_s):
    requests = closed_loops([agent(name) for name in "abcdef"], think_s)
    ours, direct = simulate(requests, SPEC, patient()).rows, simulate_direct(requests, SPEC).rows
    slowest_s = max(row.latency_s for row in direct)
    assert all(row.queue_s <= 3 * slowest_s + 6 * row.size_s for row in ours)
    assert max(map(ended_s, ours)) <= 1.001 * max(map(ended_s, direct))


@pytest.mark.parametrize(("hit_prefill_s", "is_held"), [(0.5, True), (10.0, False)])
def test_a_reported_hit_counts_only_if_it_saved_time(hit_prefill_s, is_held):
    desk = Desk(capacity=Capacity(1, per_model=True))
    desk.observe("")
    for prefill_s, cached_tokens in [(10.0, 0), *[(hit_prefill_s, 9900)] * 6]:
        desk.wait(1)
        step = desk.submit("step", session="a", prompt_tokens=10_000)
        desk.wait(prefill_s + 1)
        desk.finish(step, Served(10_000, 40, prefill_s, 1.0, cached_tokens=cached_tokens))
    assert desk.view.is_held(desk.submit("other")) is is_held


def test_a_prompt_that_was_rewritten_is_read_again():
    steps = [replace(each, unchanged_tokens=1000) for each in agent("a", 2)]
    assert simulate_direct(closed_loops([steps]), SPEC).rows[1].cached_tokens == 1000
