import random
from dataclasses import astuple

import numpy as np
import pytest
from pytest import approx

from policies.simulation.report import Row, spread, summarize


def row(request, tokens, latency_s=1.0, arrival_s=0.0, error=None):
    return Row(request, arrival_s, latency_s / 2, latency_s, 10, tokens, error)


@pytest.mark.parametrize("count", [1, 2, 40, 1000])
def test_percentiles_agree_with_numpy(count):
    rng = random.Random(count)
    values = [rng.expovariate(1) for _ in range(count)]
    assert astuple(spread(values)) == approx((*np.percentile(values, [50, 95, 99]), np.mean(values)))


def test_short_is_under_200_tokens():
    sizes = summarize([row(0, 199, latency_s=2), row(1, 200, latency_s=8)]).by_size
    assert [sizes[name].latency_s.p50 for name in ("short", "long", "all")] == [2, 8, 5]
    assert sizes["short"].ttft_s.p50 == 1


def test_the_baseline_decides_each_size():
    baseline = [row(0, 10), row(1, 500), row(2, 0, error="lost")]
    sizes = summarize([row(0, 900, latency_s=3), row(1, 5, latency_s=7), row(2, 5)], baseline).by_size
    assert (sizes["short"].latency_s.p50, sizes["long"].latency_s.p50) == (3, 7)
    assert [sizes[name].completed for name in ("all", "short", "long")] == [3, 1, 1]


def test_failures_take_time_but_count_for_nothing_else():
    summary = summarize([row(0, 100, 2, arrival_s=10), row(1, 50, 4, arrival_s=11, error="lost")])
    assert (summary.requests, summary.errors, summary.duration_s) == (2, {"lost": 1}, 5)
    assert (summary.requests_per_s, summary.output_tokens_per_s) == approx((0.2, 20))
    assert summary.by_size["all"].latency_s.p99 == 2


def test_an_empty_run_has_no_figures():
    summary = summarize([])
    assert (summary.requests_per_s, summary.by_size["all"].latency_s) == (0, None)
