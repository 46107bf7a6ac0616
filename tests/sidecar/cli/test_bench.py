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
from sidecar.tools.bench.runs import Run, save_runs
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
        ("file", '{"format": "headway-bench", "version": 2}', "format version 2"),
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
