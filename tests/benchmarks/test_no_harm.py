import json
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.no_harm import matrix
from benchmarks.no_harm.client import ClosedLoop, OpenLoop
from benchmarks.no_harm.verdict import NoReference, judge
from policies.simulation.report import Row

SIZE_S = 1.0


def rows(arrivals_s, latencies_s):
    timed = enumerate(zip(arrivals_s, latencies_s, strict=True))
    return [Row(place, arrival_s, None, latency_s, 10, 100) for place, (arrival_s, latency_s) in timed]


def open_loop(arrivals_s, direct_s, other_s):
    sizes_s = [SIZE_S] * len(arrivals_s)
    return judge(rows(arrivals_s, direct_s), rows(arrivals_s, other_s), OpenLoop(arrivals_s), sizes_s)


@pytest.mark.parametrize(
    ("other_s", "faults"),
    [
        ([10, 100], []),
        ([10, 103], []),
        ([10, 104], ["throughput"]),
        ([15, 100], []),
        ([16, 100], ["latency"]),
    ],
)
def test_throughput_and_latency_have_their_limits(other_s, faults):
    assert open_loop([0, 0], [10, 100], other_s).faults == faults


@pytest.mark.parametrize(("wait_s", "passes"), [(17.9, True), (18.1, False)])
def test_the_bound_is_three_times_the_direct_cost_and_six_times_the_size(wait_s, passes):
    verdict = open_loop([0, 1], [4, 500], [wait_s + SIZE_S, 1])
    assert (verdict.worst.wait_s, verdict.worst.bound_s) == pytest.approx((wait_s, 3 * 4 + 6 * SIZE_S))
    assert verdict.faults == ([] if passes else ["wait"])


def test_only_simultaneous_requests_may_change_places():
    assert open_loop([0, 0], [1, 50], [50, 1]).faults == []
    assert open_loop([0, 1], [1, 50], [50, 1]).faults == ["wait"]


def test_a_slow_stream_is_service_and_not_a_wait():
    direct = [replace(row, ttft_s=1.0) for row in rows([0], [21])]
    worst = judge(direct, direct, OpenLoop([0]), [SIZE_S]).worst
    assert (worst.wait_s, worst.bound_s) == (1, 3 * 21 + 6 * SIZE_S)


def test_a_closed_loop_that_starves_a_client_fails_although_its_means_are_equal():
    count = 40
    direct = rows([0, *range(count - 1)], [1, *[2] * (count - 1)])
    starved = rows([0, *range(count - 1)], [count, *[1] * (count - 1)])
    verdict = judge(direct, starved, ClosedLoop(2), [SIZE_S] * count)
    assert (verdict.throughput_ratio, verdict.latency_ratio) == (1, 1)
    assert (verdict.faults, verdict.worst.bound_s) == (["wait"], 3 * 2 + 6 * SIZE_S)


@pytest.mark.parametrize(
    ("change", "cause"), [({"error": "HTTP 503"}, "HTTP 503"), ({"output_tokens": 99}, "a shorter answer")]
)
def test_one_lost_answer_is_worse_than_any_delay_unless_direct_loses_it_too(change, cause):
    arrivals_s = [0] * 100
    whole, loop, sizes_s = rows(arrivals_s, [5] * 100), OpenLoop(arrivals_s), [SIZE_S] * 100
    lossy = [replace(whole[0], **change), *whole[1:]]
    verdict = judge(whole, lossy, loop, sizes_s)
    assert (verdict.lost, verdict.faults) == ({cause: 1}, ["lost"])
    assert verdict.harm > open_loop([0], [1], [1000]).harm
    assert judge(lossy, lossy, loop, sizes_s).faults == []


def test_nothing_passes_for_want_of_answers():
    whole = rows([0], [1])
    failed = [replace(whole[0], error="connection lost")]
    assert judge(whole, failed, OpenLoop([0]), [SIZE_S]).faults == ["throughput", "latency", "lost"]
    with pytest.raises(NoReference, match="connection lost"):
        judge(failed, failed, OpenLoop([0]), [SIZE_S])


def test_the_seed_decides_the_workloads():
    first, again, other = ([cell.workload for cell in matrix.cells(seed)] for seed in (0, 0, 1))
    assert first == again
    assert all(one != another for one, another in zip(first, other, strict=True))


TINY = """
from dataclasses import replace
from benchmarks.no_harm import backends, matrix, workloads

traffic = workloads.Traffic(replace(backends.VLLM, answer_tokens=5, clients=2), seed=0)
workload = traffic.closed_loop([*traffic.bodies(2), *traffic.bodies(2, stream=False)])
matrix.cells = lambda seed: [matrix.Cell(traffic.backend, "tiny", workload)]

from benchmarks.no_harm.__main__ import main
main()
"""


@pytest.mark.slow
def test_a_tiny_cell_runs_through_a_real_proxy(pytestconfig, tmp_path):
    command = [sys.executable, "-c", TINY, "--out", tmp_path / "out.json"]
    ran = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "| vllm (simulated) | tiny | 4 |" in ran.stdout, ran.stderr
    (cell,) = json.loads((tmp_path / "out.json").read_text())["cells"]
    assert ran.returncode == bool(cell["faults"])
    for side in ("direct", "other"):
        seen = [(row["error"], row["output_tokens"], row["ttft_s"] is None) for row in cell[side]["rows"]]
        assert seen == [(None, 5, False)] * 2 + [(None, 5, True)] * 2
