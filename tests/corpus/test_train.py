import json
import random

from click.testing import CliRunner

from corpus import train
from corpus.labels import read_rows
from predictor import Prompt, Turn, load_predictor


def write(directory, source, rows):
    (directory / f"{source}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def puzzles(count, model="m"):
    chance = random.Random(0)
    for number in range(count):
        thinking = round(chance.lognormvariate(7, 0.3))
        fields = {"output_tokens": thinking + 50, "thinking_tokens": thinking, "group": str(number)}
        yield {"model": model, "prompt": f"Solve the riddle of {'abc'[number % 3] * number}", **fields}


def test_only_a_thinking_source_thinks_and_its_effort_comes_from_the_name(tmp_path):
    for source in ("reasoning_facts", "wildchat"):
        write(tmp_path, source, puzzles(1, "oss-low"))
    (thinks,), (chats,) = (read_rows(tmp_path, source) for source in ("reasoning_facts", "wildchat"))
    assert [(row.prompt.thinking, row.prompt.effort) for row in (thinks, chats)] == [
        (True, "low"),
        (None, None),
    ]


def test_the_effect_of_thinking_is_learned_although_every_row_thinks(tmp_path):
    write(tmp_path, "reasoning_facts", puzzles(60))
    assert CliRunner().invoke(train.main, [str(tmp_path), str(tmp_path / "model")]).exit_code == 0
    model, turns = load_predictor(tmp_path / "model"), [Turn("user", "Solve the riddle of time")]
    assert model.predict(Prompt(turns, thinking=True)).p50 > 8 * model.predict(Prompt(turns)).p50


def test_an_empty_folder_is_refused_with_the_cause(tmp_path):
    result = CliRunner().invoke(train.main, [str(tmp_path), str(tmp_path / "model")])
    assert result.exit_code == 1 and "needs 10 replies" in result.output
