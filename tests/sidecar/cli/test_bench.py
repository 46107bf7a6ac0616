import asyncio
import csv
import json
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from policies.simulation.report import Row
from policies.simulation.slot_engine import EngineSpec
from sidecar.cli import main
from sidecar.tools.bench.runs import Run, load_runs, save_runs
from sidecar.tools.demo.server import SimulatedServer


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
async def url():
    async with SimulatedServer(EngineSpec(prefill_tokens_per_s=1e6, decode_tokens_per_s=1e5)) as server:
        yield server.url


@pytest.fixture
def dead_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


async def bench(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, ["bench", *arguments], catch_exceptions=False)


async def test_runs_are_compared_saved_and_exported(url):
    first = await bench("--url", url, "--requests", "12", "--save", "runs.json", "--json")
    second = await bench(
        "runs.json", "--url", url, "--requests", "12", "--api", "ollama", "--rows", "rows.csv", "--json"
    )
    (alone,), (baseline, other) = (json.loads(result.stdout)["runs"] for result in (first, second))
    assert baseline == alone
    assert (other["url"], other["models"], other["summary"]["errors"]) == (url, ["simulated:latest"], {})
    with Path("rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["run"], int(row["request"])) for row in rows] == [
        (run, n) for run in "12" for n in range(12)
    ]
    short = [row for row in rows[12:] if row["size"] == "short"]
    assert 0 < len(short) == other["summary"]["by_size"]["short"]["completed"] < 12
    assert all(int(row["output_tokens"]) < 200 for row in short)


async def test_a_users_file_is_replayed_and_nothing_private_is_saved(url):
    Path("mine.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "An essay on secrets"}], "max_tokens": 7}'
    )
    with_password = url.replace("//", "//me:secret@") + "?key=secret"
    result = await bench(
        *("--url", with_password, "--key", "secret", "--workload", "mine.jsonl"),
        *("--requests", "3", "--rate", "100", "--save", "runs.json"),
    )
    saved = Path("runs.json").read_text()
    rows = json.loads(saved)["runs"][0]["rows"]
    assert [row["output_tokens"] for row in rows] == [7, 7, 7]
    assert 0 == rows[0]["arrival_s"] < rows[1]["arrival_s"] < rows[2]["arrival_s"]
    assert "secret" not in saved + result.output


async def test_a_files_runs_are_sent_once_each_in_a_closed_loop(url):
    Path("mine.csv").write_text(
        "run,step,gap_s,prompt,max_tokens\na,2,0.05,Third,3\n,,,Alone,9\na,0,,First,1\na,1,0.02,Second,2\n"
    )
    result = await bench("--url", url, "--workload", "mine.csv", "--save", "runs.json", "--json")
    (run,) = load_runs(Path("runs.json"))
    ((first, second, third),) = ([run.rows[place] for place in places] for places in run.agent_runs)
    assert (len(run.rows), [row.output_tokens for row in (first, second, third)]) == (4, [1, 2, 3])
    assert second.arrival_s == pytest.approx(first.latency_s + 0.02)
    assert third.arrival_s == pytest.approx(second.arrival_s + second.latency_s + 0.05)
    assert third.latency_s > 0  # it was not sent early
    summary = json.loads(result.stdout)["runs"][0]["agent_runs"]
    assert summary["all_done_s"] == summary["completion_s"]["mean"] == third.arrival_s + third.latency_s


async def test_the_built_in_agents_can_be_compared_with_a_saved_run(url, monkeypatch):
    monkeypatch.setattr("sidecar.tools.bench.agents._TOOL_S", 0)
    arguments = "--url", url, "--agents", "--requests", "2", "--max-tokens", "2"
    await bench(*arguments, "--save", "runs.json")
    result = await bench("runs.json", *arguments, "--json", "--rows", "rows.csv")
    summaries = [run["agent_runs"] for run in json.loads(result.stdout)["runs"]]
    assert [(each["runs"], each["failed"]) for each in summaries] == [(2, 0), (2, 0)]
    assert {row["agent_run"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())} == {
        "0",
        "1",
    }


async def test_the_table_of_agents_leaves_out_a_run_with_a_failed_step():
    rows = [Row(0, 0, 1, 1, 1, 1), Row(1, 2, 1, 2, 1, 1), Row(2, 1, 1, 8, 1, 1)]
    failed = [*rows[:2], Row(2, 1, None, 1, 1, 0, "full")]
    save_runs(Path("runs.json"), [Run("http://a", [], "w", each, [[0, 1], [2]]) for each in (rows, failed)])
    lines = [line.split() for line in (await bench("runs.json")).stdout.splitlines()]
    assert ["1", "0/2", "6.00", "6.00", "7.96", "9.00", "1.00"] in lines
    assert ["2", "1/2", "4.00", "4.00", "4.00", "-", "0.67"] in lines


async def test_a_file_of_version_1_opens_whole_and_is_still_a_baseline(url):
    old = Path(__file__).with_name("saved_bench_v1.json")  # as commit e4b607b wrote it
    result = await bench(str(old), "--url", url, "--requests", "3", "--rate", "100", "--save", "new.json")
    before, after = (json.loads(path.read_text()) for path in (old, Path("new.json")))
    assert (before["version"], after["version"], len(after["runs"])) == (1, 2, 2)
    assert after["runs"][0] == before["runs"][0] | {"agent_runs": []}
    assert "Agents" not in result.output


async def test_the_table_gives_ratios_and_keeps_text_inert():
    before = Run("http://a", ["[/b]"], "w", [Row(0, 0, 2, 4, 1, 10), Row(1, 0, 1, 1, 1, 10)])
    after = Run(
        "http://b\x1b[2J", ["m"], "w", [Row(0, 0, 0.75, 5, 1, 10), Row(1, 0, None, 1, 1, 0, "[red]\x1bfull")]
    )
    save_runs(Path("runs.json"), [before, after])
    text = (await bench("runs.json")).stdout
    lines = [line.split() for line in text.splitlines()]
    assert ["short", "1", "2", "1.500", "1.950", "1.990", "2.500", "3.850", "3.970"] in lines
    assert ["2/1", "0.50x", "0.38x", "0.38x", "2.00x", "1.30x", "1.26x"] in lines
    assert "[/b]" in text and r"Run 2, 1 failed: [red]\x1bfull" in text and "\x1b" not in text


@pytest.mark.parametrize("comes_first", [True, False])
async def test_a_dead_endpoint_is_one_line_before_any_run(url, dead_url, comes_first):
    first, second = (dead_url, url) if comes_first else (url, dead_url)
    result = await bench("--url", first, "--url", second)
    assert (result.exit_code, result.output) == (
        1,
        f"Error: {dead_url}: cannot connect: Connection refused\n",
    )


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("", "", "nothing to do"),
        ("--url localhost:80", "", "--url must look like"),
        ("--url http://127.0.0.1:99999", "", "--url must look like"),
        ("--url URL --rate nan", "", "--rate must be a number above zero"),
        ("--url URL --header secret", "", "--header must look like"),
        ("--url URL --header Content-Length:1", "", "cannot set content-length"),
        ("--url URL --key sécret", "", "--key must be printable ASCII"),
        ("--url URL --workload file", "", "file holds no requests"),
        (
            "--url URL --workload file",
            '{"prompt": "a"}\n{"messages": "b"}',
            'file, line 2: expected "messages"',
        ),
        ("--url URL --workload file --save ./file", '{"prompt": "a"}', "would be overwritten"),
        ("--url URL --save missing/runs.json", "", "its folder is missing"),
        ("missing", "", "missing: No such file"),
        ("file", '{"prompt": "a"}', "goes after --workload"),
        ("file", '{"format": "headway-bench", "version": 3}', "format version 3"),
        (
            "file",
            '{"format": "headway-bench", "version": 2, "runs": '
            '[{"url": "", "models": [], "workload": "", "rows": [], "agent_runs": [[0]]}]}',
            "agent_runs must list places in rows",
        ),
        ("--url URL --agents --workload file", "", "choose one"),
        (
            "--url URL --workload file",
            '{"prompt": "a", "run": 1, "step": 0}\n' * 2,
            'line 2: run "1" already has',
        ),
        ("file", '{"format": "headway-bench", "version": 1, "runs": [{}]}', "runs.0.url: Field required"),
        ("a.json b.json", "", "different workloads"),
        ("a.json --url URL", "", "another workload"),
    ],
)
async def test_bad_input_is_one_line(dead_url, arguments, content, message):
    Path("file").write_text(content)
    for name in "ab":
        save_runs(Path(f"{name}.json"), [Run(dead_url, [], name, [])])
    result = await bench(*arguments.replace("URL", dead_url).split())
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert message in result.output
    assert Path("file").read_text() == content
