import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from sidecar.cli import main

TOKENS = {"amber": 20, "birch": 150, "cedar": 1200}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, count, **fields):
    chance = random.Random(name)
    lines = [
        {
            "prompt": f"Run {kind} on {''.join(chance.choices('abcdef', k=6))}",
            "output_tokens": round(TOKENS[kind] * chance.lognormvariate(0, 0.3)),
            **fields,
        }
        for kind in chance.choices(list(TOKENS), k=count)
    ]
    Path(name).write_text("\n".join(map(json.dumps, lines)))


def run(command):
    return CliRunner().invoke(main, command.split())


def test_a_model_trained_on_a_small_file_beats_the_bundled_one_on_such_traffic():
    write("old.jsonl", 200)
    write("new.jsonl", 200)
    assert run("train old.jsonl --out model").exit_code == 0
    before, after = (
        json.loads(run(f"eval new.jsonl --json {model}").stdout) for model in ("", "--model model")
    )

    assert before["all"]["tau"] + 0.2 < after["all"]["tau"]
    assert after["sources"]["new"]["short_long_pairs"] > 0.99


def test_eval_prints_each_source_as_plain_text_and_draws_a_plot():
    write("a.jsonl", 40, source="[/b]\x1b")
    write("b.jsonl", 7, finish_reason="length")
    result = run("eval a.jsonl b.jsonl --plot plot.png")

    assert r"[/b]\x1b" in result.stdout
    assert "capped or cancelled: 7" in result.stdout
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_eval_scores_the_forecast_that_predict_gives():
    line = {"prompt": "Write a 2,000-word essay on tides.", "max_tokens": 50, "output_tokens": 40}
    Path("a.jsonl").write_text(json.dumps(line))
    assert json.loads(run("predict a.jsonl").stdout)["p50"] == 50
    assert json.loads(run("eval a.jsonl --json").stdout)["all"]["p50_error_tokens"] == 10


def test_train_ends_with_a_command_that_can_be_pasted():
    write("a.jsonl", 20)
    result = CliRunner().invoke(main, ["train", "a.jsonl", "--out", "my model"])
    assert result.stdout.endswith("headway serve --model 'my model'\n")


def test_a_source_left_out_is_scored_by_a_model_that_has_not_seen_it():
    write("varied.jsonl", 150)
    write("huge.jsonl", 150, output_tokens=50_000)
    sources = json.loads(run("eval varied.jsonl huge.jsonl --leave-one-source-out --json").stdout)["sources"]
    assert sources["huge"]["mean_ratio"] < 0.1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train few.jsonl --out model", "training needs 10 replies"),
        ("train empty.jsonl --out model", "got 0"),
        ("train few.jsonl --out few.jsonl", "cannot write a model to few.jsonl"),
        ("eval empty.jsonl", "nothing to score"),
        ("eval few.jsonl --model nowhere", "cannot read nowhere"),
        ("eval few.jsonl --plot plot.txt", "--plot must end in"),
        ("eval few.jsonl --leave-one-source-out", "needs two sources"),
        ("eval few.jsonl --leave-one-source-out --model model", "takes no --model"),
    ],
)
def test_bad_input_is_one_line(command, cause):
    write("few.jsonl", 3)
    write("empty.jsonl", 0)
    result = run(command)

    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
