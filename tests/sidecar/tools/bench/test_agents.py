import itertools

from sidecar.tools.bench.agents import bundled_agents, uncached
from sidecar.tools.bench.workload import Request, agent_runs, fingerprint, plan, read_scripts


def test_each_step_extends_the_last_and_a_rate_moves_only_the_starts():
    workload = plan(bundled_agents(3, seed=0), 3, rate_per_s=1)
    runs = [[workload[place] for place in places] for places in agent_runs(workload)]
    assert 0 == runs[0][0].arrival_s < runs[1][0].arrival_s < runs[2][0].arrival_s
    assert len({run[0].body["messages"][0]["content"] for run in runs}) == 3
    for run in runs:
        for before, step in itertools.pairwise(run):
            assert (step.arrival_s, step.body["messages"][:-2]) == (0.25, before.body["messages"])


def test_each_measurement_has_one_system_prompt_of_its_own():
    workload = plan(bundled_agents(2, seed=0), 2)
    (first,), (second,) = ({each.body["system"][:8] for each in uncached(workload)} for _ in range(2))
    assert first != second


def test_a_runs_labels_are_not_sent_but_tell_workloads_apart(tmp_path):
    (path := tmp_path / "file").write_text('{"run": 0, "step": 1, "gap_s": 0, "prompt": "a"}')
    workload = plan(read_scripts(str(path)), 1)
    assert workload == [Request(0, {"prompt": "a"}, step=0)]
    assert fingerprint(workload) != fingerprint([Request(0.0, {"prompt": "a"})])
