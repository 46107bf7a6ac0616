import csv
import gzip
import json
import sys
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from policies.config import PauseConfig, SchedulerConfig
from policies.job import Outcome
from policies.ordering import POLICIES, Aging, Fifo
from policies.simulation.simulator import simulate
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import as_poisson
from sidecar.cli import main
from sidecar.tools.simulate.sample import sample_requests

PLUGIN = """
from policies import Policy

class Prompts(Policy):
    def key(self, job):
        return job.arrival_s + job.prompt_tokens

class Broken(Policy):
    def key(self, job):
        raise ValueError("\\x1b[2J")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "my_policies", raising=False)
    (tmp_path / "my_policies.py").write_text(PLUGIN)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(main, ["simulate", *arguments])


def report(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    parsed = json.loads(result.stdout)
    return parsed | {each["policy"]: each for each in parsed["runs"]}


def p50(each, group):
    return each["groups"][group]["latency_s"]["p50"]


def jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def read_rows(folder):
    return list(csv.DictReader((folder / "rows.csv").read_text().splitlines()))


def log_line(row, **fields):
    return {
        "time": datetime.fromtimestamp(1.7e9 + row.arrival_s + row.latency_s, UTC).isoformat(),
        "level": "info",
        "message": "request",
        "tenant": row.tenant,
        "class": row.service_class,
        "outcome": Outcome.COMPLETED,
        "queue_ms": round(row.queue_s * 1000),
        "total_ms": round(row.latency_s * 1000),
        "prompt_tokens": row.prompt_tokens,
        "output_tokens": row.output_tokens,
        "predicted_tokens": None,
    } | fields


def served_rows(spec):
    return simulate(as_poisson(sample_requests(300, 1), 0.8, spec, 1), spec, Fifo(SchedulerConfig())).rows


def test_the_built_in_workload_compares_every_policy_by_class():
    found = report("--requests", "400")
    assert [each["policy"] for each in found["runs"]] == [*POLICIES, "oracle"]
    assert list(found["fair"]["groups"]) == ["all", "short", "long", "interactive", "standard", "batch"]
    assert p50(found["oracle"], "short") < p50(found["sjf"], "short") < p50(found["fifo"], "short")
    assert p50(found["fair"], "interactive") < p50(found["aging"], "interactive")
    assert found == report("--requests", "400") != report("--requests", "400", "--seed", "1")


def test_table_plot_and_rows(folder):
    result = run(
        "--requests",
        "50",
        "--burst",
        "--policy",
        "fifo",
        "--policy",
        "fair",
        "--plot",
        "a.png",
        "--rows",
        "rows.csv",
    )
    assert "Simulated: 50 requests in one burst" in result.output
    assert "interactive" in result.output
    assert (folder / "a.png").read_bytes().startswith(b"\x89PNG")
    rows = read_rows(folder)
    assert [row["run"] for row in rows] == ["fifo"] * 50 + ["fair"] * 50
    assert all(
        float(row["latency_s"])
        == pytest.approx(sum(float(row[part]) for part in ("queue_s", "backend_s", "paused_s")))
        for row in rows
    )


def test_requests_are_forecast_by_the_real_predictor(folder):
    essay = {"prompt": "Write a 2,000-word essay on tides.", "output_tokens": 2000}
    word = {"messages": [{"role": "user", "content": "Is 91 prime? Answer yes or no."}], "output_tokens": 2}
    (folder / "requests").write_text(jsonl([essay, word]))
    found = report("requests", "--requests", "40", "--burst")
    assert p50(found["fair"], "short") == pytest.approx(p50(found["oracle"], "short"))
    assert p50(found["fair"], "short") < 0.2 * p50(found["fifo"], "short")


def test_models_swap_when_asked_to(folder):
    lines = [
        {"arrival_s": 0, "input_tokens": 9, "output_tokens": 50, "model": "ab"[n % 2]} for n in range(20)
    ]
    (folder / "trace").write_text(jsonl(lines))
    found = report("trace", "--resident-models", "1")
    assert (found["fifo"]["model_loads"], found["fair"]["model_loads"]) == (20, 3)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfarrival_s,input_tokens,output_tokens\r\n12,30,7\r\n\r\n10.5,20,5\r\n",
        b"TIMESTAMP,ContextTokens,GeneratedTokens\n"
        b"2023-11-16 18:15:46.6805900,20,5\n2023-11-16 18:15:48.1805900,30,7\n",
        gzip.compress(
            b'{"timestamp": 0, "input_length": 20, "output_length": 5, "hash_ids": [0]}\n'
            b'{"timestamp": 1500, "input_length": 30, "output_length": 7, "hash_ids": [0]}\n',
            mtime=0,
        ),
    ],
    ids=["ours", "azure", "mooncake"],
)
def test_a_trace_keeps_its_times_unless_given_a_load(folder, content):
    (folder / "trace").write_bytes(content)
    report("trace", "--policy", "fifo", "--rows", "rows.csv")
    rows = [(row["arrival_s"], row["prompt_tokens"], row["output_tokens"]) for row in read_rows(folder)]
    assert rows == [("0.0", "20", "5"), ("1.5", "30", "7")]
    assert report("trace", "--load", "0.5")["load"] == pytest.approx(0.5)


@pytest.mark.parametrize(("slots", "tolerance"), [(1, 0.01), (4, 0.15)])
def test_a_log_replayed_under_its_own_policy_gives_its_own_latencies(folder, slots, tolerance):
    rows = served_rows(EngineSpec(slots, prefill_tokens_per_s=3000, decode_tokens_per_s=30))
    refused = log_line(rows[0], outcome=Outcome.QUEUE_FULL, prompt_tokens=0, output_tokens=0)
    other = {"level": "info", "message": "listening"}
    (folder / "log").write_text(
        "a banner, not JSON\n" + jsonl([other, refused, *map(log_line, rows)]) + '{"cut'
    )
    found = report("log", "--policy", "fifo", "--policy", "fair")
    assert (found["requests"], found["engine"]["slots"]) == (300, slots)
    mean_s = sum(row.latency_s for row in rows) / len(rows)
    assert found["fifo"]["groups"]["all"]["latency_s"]["mean"] == pytest.approx(mean_s, rel=tolerance)
    assert p50(found["fair"], "interactive") < p50(found["fifo"], "interactive")
    assert "never ran and so have no size: 1" in run("log", "--policy", "fifo").stderr


def test_a_paused_request_in_a_log_is_not_taken_for_a_second_slot(folder):
    spec = EngineSpec()
    rows = simulate(
        as_poisson(sample_requests(300, 1), 0.8, spec, 1), spec, Aging(SchedulerConfig(pausing=PauseConfig()))
    ).rows
    (folder / "log").write_text(jsonl(log_line(row, paused_ms=round(row.paused_s * 1000)) for row in rows))
    engine = report("log", "--policy", "fifo")["engine"]
    assert any(row.pauses for row in rows)
    assert (engine["slots"], engine["decode_tokens_per_s"]) == (1, pytest.approx(50, rel=0.05))


def test_a_logged_forecast_is_the_one_used(folder):
    lines = [
        log_line(row, predicted_tokens=100_000 // row.output_tokens) for row in served_rows(EngineSpec())
    ]
    (folder / "log").write_text(jsonl(lines))
    found = report("log", "--burst", "--policy", "fifo", "--policy", "sjf")
    assert p50(found["sjf"], "short") > p50(found["fifo"], "short")


def test_the_configuration_sets_tenants_and_classes(folder):
    (folder / "c.yaml").write_text(
        "tenants: [{name: chat, requests_per_minute: 2}]\nclasses: {batch: {max_wait_s: 1}}"
    )
    arguments = ("--requests", "40", "--burst", "--policy", "fair")
    assert report(*arguments)["fair"]["refused"] == {}
    found = report(*arguments, "--config", "c.yaml")["fair"]
    assert set(found["refused"]) == {"rate_limited", "waited_too_long"}
    assert found["groups"]["interactive"]["completed"] == 2
    assert run(*arguments, "--config", "c.yaml", "--plot", "a.svg").exit_code == 0


def test_a_tenants_name_stays_text(folder):
    (folder / "trace").write_text(
        jsonl([{"arrival_s": 0, "input_tokens": 0, "output_tokens": 0, "tenant": "=1\x1b"}])
    )
    assert run("trace", "--rows", "rows.csv").exit_code == 0
    assert read_rows(folder)[0]["tenant"] == "'=1\\x1b"


def test_a_users_policy_is_checked_and_compared():
    passed = run("--check", "--policy", "my_policies:Prompts")
    assert (passed.exit_code, passed.output) == (0, "my_policies:Prompts: passed 8 of 8 checks\n")
    assert "my_policies:Prompts" in report("--requests", "20", "--policy", "my_policies:Prompts")


@pytest.mark.parametrize("arguments", [["--check"], ["--requests", "5"]])
def test_a_broken_policy_fails_in_plain_words(arguments):
    result = run("--policy", "my_policies:Broken", *arguments)
    assert result.exit_code == 1
    assert "raised ValueError: \\x1b[2J" in result.output


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (b"", ["f"], "f holds no requests"),
        (b"", ["missing"], "missing: No such file"),
        (b"\x1f\x8bxx", ["f"], "damaged gzip"),
        (b'{"prompt": "a", "output_tokens": 1}\n[1]', ["f"], "line 2: expected a JSON object"),
        (b'{"prompt": "a"}', ["f"], 'line 1: "output_tokens" is missing'),
        (b'{"prompt": "a", "output_tokens": 1e30}', ["f"], "is over 10,000,000"),
        (b'{"prompt": "a", "output_tokens": 1, "class": ["x"]}', ["f"], '"class" must be one of'),
        (b"arrival_s,input_tokens,output_tokens\n0,nan,1", ["f"], 'line 2: "input_tokens" must be a number'),
        (b"TIMESTAMP,ContextTokens,GeneratedTokens\nnoon,1,1", ["f"], "ISO 8601"),
        (b'{"level": "info", "message": "listening"}', ["f"], "holds no requests"),
        (b'{"prompt": "a", "output_tokens": 1}', ["f", "trace"], "give one kind"),
        (b"", ["f", "--rows", "./f"], "would be overwritten"),
        (b"", ["--rows", "no/rows.csv"], "folder is missing"),
        (b"", ["--plot", "a.txt"], "must end in"),
        (b"", ["--policy", "lifo"], "lifo"),
        (b"", ["--load", "nan"], "not a number"),
        (b"", ["--load", "1", "--burst"], "choose one"),
        (b"", ["--swap-seconds", "1"], "needs --resident-models"),
        (b"", ["--check", "f"], "takes no FILE"),
    ],
)
def test_bad_input_names_its_cause(folder, content, arguments, cause):
    (folder / "f").write_bytes(content)
    (folder / "trace").write_text("arrival_s,input_tokens,output_tokens\n0,1,1")
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr.splitlines()[-1]
    assert (folder / "f").read_bytes() == content
