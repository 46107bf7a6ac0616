"""Every command gives for a file as users save it what it gives for the clean file, or says why not."""

import asyncio
import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from policies.simulation.slot_engine import EngineSpec
from sidecar.cli import main
from sidecar.tools.demo.server import SimulatedServer

REQUESTS = [
    {"prompt": 'Write an essay; call it "Tides, and cafés".\nBe thorough.', "output_tokens": 1200},
    {"prompt": "42", "output_tokens": 2, "max_tokens": 1500, "temperature": 0.5},
    {"messages": [{"role": "user", "content": "Is 91 prime?"}], "output_tokens": 9, "think": False},
]
HEADER = "arrival_s,input_tokens,output_tokens"
TRACE = f"{HEADER},tenant,class\n0.5,1200,30,café,batch\n1.625,20,1500,007,interactive\n"
TRACE_ROWS = [("0.0", "1200", "30", "café", "batch"), ("1.125", "20", "1500", "007", "interactive")]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def json_lines(bodies):
    return "".join(json.dumps(body) + "\n" for body in bodies)


def batch(bodies, labels=()):
    return json_lines(
        {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions"}
        | {"body": {name: value for name, value in body.items() if name not in labels}}
        | {name: body[name] for name in labels}
        for number, body in enumerate(bodies)
    )


def spreadsheet(bodies, delimiter, decimal_mark="."):
    def cell(value):
        if isinstance(value, list | bool):
            return json.dumps(value).replace("false", "FALSE")
        return str(value).replace(".", decimal_mark) if isinstance(value, float) else value

    names = list(dict.fromkeys(name for body in bodies for name in body))
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([["March, by team", "", ""], [], [name.replace("_", " ").title() for name in names]])
    writer.writerows([cell(body.get(name, "")) for name in names] for body in bodies)
    return "\ufeff" + text.getvalue()


FORMS = {
    "array": json.dumps,
    "indented array": lambda bodies: "\ufeff" + json.dumps(bodies, indent=4).replace("\n", "\r\n"),
    "jq": lambda bodies: "\n".join(json.dumps(body, indent=2) for body in bodies),
    "joined files": lambda bodies: "".join("\ufeff" + json_lines([body]) for body in bodies),
    "capitals": lambda bodies: json_lines(bodies).replace('"output_tokens"', '"OutputTokens"'),
    "batch": batch,
    "labelled batch": lambda bodies: batch(bodies, labels=["output_tokens"]),
    "commas": lambda bodies: spreadsheet(bodies, ","),
    "semicolons": lambda bodies: spreadsheet(bodies, ";", decimal_mark=","),
    "tabs": lambda bodies: spreadsheet(bodies, "\t"),
}


def run(content, *arguments):
    Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def output(content, *arguments):
    result = run(content, *arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def simulated(content):
    output(content, "simulate", "file", "--policy", "fifo", "--rows", "rows.csv")
    columns = ("arrival_s", "prompt_tokens", "output_tokens", "tenant", "service_class")
    with Path("rows.csv").open(encoding="utf-8") as file:
        return [tuple(row[name] for name in columns) for row in csv.DictReader(file)]


@pytest.mark.parametrize("command", ["predict file", "eval file --json", "simulate file --json"])
def test_every_form_of_requests_gives_the_same_report(command):
    clean = output(json_lines(REQUESTS), *command.split())
    found = {name: output(form(REQUESTS), *command.split()) for name, form in FORMS.items()}
    assert found == dict.fromkeys(FORMS, clean)


async def test_bench_sends_the_same_workload_from_every_form():
    async def workload(content):
        await asyncio.to_thread(
            output,
            content,
            "bench",
            "--url",
            server.url,
            "--workload",
            "file",
            "--requests",
            "3",
            "--save",
            "r",
        )
        return json.loads(Path("r").read_text())["runs"][0]["workload"]

    async with SimulatedServer(EngineSpec(prefill_tokens_per_s=1e6, decode_tokens_per_s=1e5)) as server:
        clean = await workload(json_lines(REQUESTS))
        assert {name: await workload(form(REQUESTS)) for name, form in FORMS.items()} == dict.fromkeys(
            FORMS, clean
        )
    assert output("\ufeff" + Path("r").read_text(), "bench", "file") == output("", "bench", "r")


def test_train_reads_a_spreadsheet():
    bodies = [{"prompt": f"Write {count} words", "output_tokens": count} for count in range(20, 60)]
    assert "Trained on 40 examples" in output(FORMS["semicolons"](bodies), "train", "file", "--out", "model")


def test_a_source_is_named_without_its_files_suffix():
    Path("Chat.CSV.gz").write_bytes(gzip.compress(FORMS["commas"](REQUESTS).encode()))
    assert list(json.loads(output("", "eval", "Chat.CSV.gz", "--json"))["sources"]) == ["Chat"]


SEMICOLONS = TRACE.replace(",", ";")
TRACES = {
    "capitals": TRACE.replace("tenant,class", "Tenant,Class").replace("batch", "Batch"),
    "words": TRACE.replace(HEADER, "Arrival (s),Input Tokens ,OUTPUT-TOKENS"),
    "semicolons": SEMICOLONS,
    "tabs": TRACE.replace(",", "\t"),
    "title": "[draft] March,,,,\nRows,2\n,,,,\n" + TRACE,
    "separator line": "sep=;\n" + SEMICOLONS,
    "old Mac": TRACE.replace("\n", "\r"),
    "spaces": TRACE.replace(",", ", "),
    "empty column and rows": TRACE.replace("\n", ",\r\n,,,,,\r\n"),
    "index column": "," + TRACE.replace("\n", "\n7,", 2),
    "joined files": TRACE.replace("\n1.625", f"\n\ufeff{HEADER},tenant,class\n1.625"),
    "code fence": f"```csv\n{TRACE}```\n",
    "decomposed accent": TRACE.replace("é", "e\u0301"),
    "quoted thousands": TRACE.replace("1200", '"1,200"'),
    "decimal commas": SEMICOLONS.replace(".", ",").replace("1200", "1.200").replace("1500", "1\u202f500"),
    "quoted decimal commas": TRACE.replace("0.5", '"0,5"').replace("1.625", '"1,625"'),
    "fixed decimals": TRACE.replace("0.5", "0.500").replace(",30,", ",30.000,"),
}


@pytest.mark.parametrize("content", TRACES.values(), ids=TRACES)
def test_a_trace_as_a_spreadsheet_saves_it(content):
    assert simulated(content) == TRACE_ROWS


def test_a_row_may_leave_out_its_last_cells():
    assert simulated(TRACE.replace(",007,interactive", ""))[1] == (
        "1.125",
        "20",
        "1500",
        "default",
        "standard",
    )


def test_azures_and_mooncakes_timestamps_are_told_apart_in_any_case():
    azure = "timestamp;contexttokens;Generated Tokens\n2023-11-16 18:15:46;1;2\n2023-11-16 18:15:48;3;4"
    mooncake = 'TIMESTAMP,Input_Length,Output_Length,hash_ids\n0,1,2,[0]\n2000,3,4,"[0, 1]"'
    assert [row[:3] for row in simulated(azure)] == [("0.0", "1", "2"), ("2.0", "3", "4")]
    assert simulated(mooncake) == simulated(azure)


def test_a_trace_with_prompts_keeps_its_times_and_is_forecast_from_them():
    sizes = {"arrival_s": 0, "input_tokens": 9}
    bodies = [  # the answers belie the prompts
        {"prompt": "Hello", "output_tokens": 500} | sizes,
        {"prompt": "Write a 2,000-word essay on tides.", "output_tokens": 2} | sizes | {"arrival_s": 1},
        {"prompt": "Is 91 prime? Answer yes or no.", "output_tokens": 900} | sizes | {"arrival_s": 1},
    ]
    for content in (json_lines(bodies), FORMS["commas"](bodies)):
        assert [row[0] for row in simulated(content)] == ["0.0", "1.0", "1.0"]
        report = output(content, "simulate", "file", "--policy", "sjf", "--json")
        assert json.loads(report)["runs"][0]["groups"]["short"]["latency_s"]["p50"] > 900 / 50


def test_a_log_is_read_among_other_output_or_as_an_array():
    sizes = {"prompt_tokens": 9, "output_tokens": 5, "queue_ms": 0, "total_ms": 100}
    log = [{"time": f"2026-01-01T00:00:0{s}", "level": "info", "message": "request"} | sizes for s in (1, 2)]
    clean = simulated(json_lines(log))
    assert (
        simulated(b"[ok] d\xe9marr\xe9\n" + json_lines(log).encode()) == simulated(json.dumps(log)) == clean
    )


def test_a_single_column_keeps_its_prompts_whole():
    bodies = [{"prompt": "Hello, you"}, {"prompt": "Write an essay. " * 10_000}]
    content = "Prompt;;\n" + "".join(f"{body['prompt']};;\n" for body in bodies)
    assert output(content, "predict", "file") == output(json_lines(bodies), "predict", "file")


REFUSED = [
    (f"{HEADER}\n0,1,1\n0.5,1,200,30", "line 3: 4 cells, but the header names 3"),
    (f"{HEADER},\n0.5,1,200,30", "line 2: 4 cells, but the header names 3"),
    (f"{HEADER},tenant\n0,1,1\n0.5,1,200,30", 'line 3: 30 under "tenant" may belong to the column before'),
    (f"{HEADER},tenant\n0.5,1,200,30,", 'line 2: 30 under "tenant" may belong to the column before'),
    (f"{HEADER}\n0.5,1.200,30", 'line 2: "input_tokens" is 1.200, which could mean 1.2 or 1200'),
    (f"{HEADER}\n1,2.000,30", 'line 2: "input_tokens" is 2.000, which could mean 2 or 2000'),
    (f"{HEADER}\n4,314;1;1".replace(",", ";", 2), 'line 2: "arrival_s" is 4,314, which could mean'),
    (f"{HEADER}\n0.5;1;1\n0,7;1;1\n4.314;1;1".replace(",", ";", 2), 'line 4: "arrival_s" is 4.314'),
    (f"{HEADER}\n0,#DIV/0!,1", 'line 2: "input_tokens" must be a number, zero or more, not the text \'#DIV'),
    (f"{HEADER}\n0,,1", 'line 2: "input_tokens" is missing'),
    ("arrival_s,input_tokens\n0,1", 'line 2: "output_tokens" is missing'),
    (f"{HEADER},Output Tokens\n0,1,1,2", 'line 1: two columns are headed "output_tokens"'),
    (f"0,1,1\n{HEADER}\n2,1,1", "line 1: this looks like data, but the header is below it"),
    (f"{HEADER}\n0,1,1\noutput_tokens,input_tokens,arrival_s\n1,1,0", "line 3: a second header"),
    ("0,1,1\n1,1,1", "line 1: expected a JSON object, an array of them, or a header with"),
    ("TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 18:15,1,1", 'line 2: "timestamp" must be an ISO'),
    ('prompt,output_tokens\n"two\nlines",1\n"open,2\nnext,3', "line 4: not valid CSV"),
    ("prompt,output_tokens\nHi,1\nBye,2\nTotal,3", "line 4: this looks like a row of totals"),
    ("messages,output_tokens\n[{'role': 'user'}],1", 'line 2: "messages" must hold JSON'),
    (TRACE.encode("utf-16"), "line 1: not UTF-8 text; save the file as UTF-8"),
    (TRACE.encode("cp1252"), "line 2: not UTF-8 text; save the file as UTF-8"),
    (json.dumps([*REQUESTS, {"prompt": "Hi"}]), 'line 1, item 4: "output_tokens" is missing'),
    ('[\n{"prompt": "a", "output_tokens": 1},\n{"prompt":\n a}]', "line 4: not valid JSON"),
    ('[\n{"prompt": "a", "output_tokens": 1},\n', 'line 2: the array has no closing "]"'),
    ('["Hello"]', "line 1, item 1: expected a JSON object"),
    ("[" * 100_000, "line 1: not valid JSON (nested too deeply"),
    ("// March\n" + json.dumps(REQUESTS, indent=1), "line 1: not valid JSON; remove the text above"),
    ('{"prompt": "a", "Prompt": "b"}', 'line 1: "prompt" is given twice'),
    (batch(REQUESTS).replace("chat/completions", "embeddings"), 'line 1: "url" must be a route that'),
    ('{"custom_id": "a", "response": {"body": {}}}', "line 1: this is a batch's result"),
]


@pytest.mark.parametrize(("content", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_read_with_certainty_is_refused_by_line_and_cause(content, cause):
    result = run(content, "simulate", "file")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"Error: file, {cause}")
