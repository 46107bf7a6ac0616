"""On random engines and traffic, the default scheduler is no worse than going direct."""

import random
import statistics

import pytest

from policies.config import PauseConfig, SchedulerConfig
from policies.estimates.length import Length
from policies.ordering import Fair
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.workload import Request
from tests.policies.driving import ended_s
from tests.policies.random_workloads import random_case

CONFIG = SchedulerConfig(pausing=PauseConfig())


@pytest.mark.parametrize("exact", [True, False], ids=["exact forecasts", "real forecasts"])
@pytest.mark.parametrize("seed", range(1000, 1020))
@pytest.mark.slow
def test_throughput_mean_latency_and_waits_are_no_worse(seed, exact):
    case = random_case(seed, exact=exact)
    direct = simulate_direct(case.requests, case.engine).rows
    ours = simulate(case.requests, case.engine, Fair(CONFIG), metrics=case.metrics).rows
    assert not any(row.error for row in ours), case.name

    # Short answers go first, so the last one is a long one, and ends alone. That is not lost throughput.
    last = max(ours, key=ended_s)
    assert max(map(ended_s, direct)) >= 0.97 * (last.arrival_s + last.ttft_s), case.name
    assert mean_latency_s(ours) <= 1.05 * mean_latency_s(direct), case.name

    # In a closed loop twins arrive at different times, and a wrong forecast misjudges whose turn it is.
    by_twin = exact and not case.clients and len({each.queue_key for each in case.requests}) == 1
    worst_s = max(row.latency_s for row in direct)
    for row, twin in zip(ours, direct, strict=True):
        bound_s = 3 * (twin.latency_s if by_twin else worst_s) + CONFIG.stretch * row.size_s
        assert row.queue_s + row.paused_s <= bound_s, case.name


def mean_latency_s(rows):
    return statistics.fmean(row.latency_s for row in rows)


@pytest.mark.parametrize("seed", [5041, 5069])
def test_pauses_for_higher_classes_cost_little_throughput_in_an_overload(seed):
    case = random_case(seed, exact=False, classes=True)
    direct = simulate_direct(case.requests, case.engine).rows
    ours = simulate(case.requests, case.engine, Fair(CONFIG)).rows
    assert any(row.pauses for row in ours)
    assert max(map(ended_s, direct)) > 0.96 * max(map(ended_s, ours))


@pytest.mark.slow
def test_the_bound_holds_on_an_engine_that_is_never_seen_to_decode_without_a_prefill():
    rng, engine, arrival_s, requests = random.Random(1), BatchingSpec(), 0.0, []
    for _ in range(1500):
        arrival_s += rng.expovariate(30)
        prompt_tokens = min(int(rng.lognormvariate(6.5, 1)) + 5, 7000)
        answer = {"output_tokens": rng.randint(50, 350), "length": Length(100, 200, 300, 200)}
        requests.append(Request(prompt_tokens=prompt_tokens, arrival_s=arrival_s, **answer))
    direct = simulate_direct(requests, engine).rows
    ours = simulate(requests, engine, Fair(CONFIG)).rows
    for row, twin in zip(ours, direct, strict=True):
        assert row.queue_s <= 3 * twin.latency_s + CONFIG.stretch * 3  # none takes 3 s alone
