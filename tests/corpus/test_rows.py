import hashlib

import pytest

from corpus.answers import Answer, request
from corpus.rows import MAX_REQUEST_CHARS, rows
from corpus.runs import MAX_RUN_CHARS, Call, Turn, steps
from corpus.scrubbing import scrub


def rows_of(answers, share=1):
    return list(rows("sample", answers, lambda text: len(text.split()), share))


def answer(prompt="Hi", text="Hello there", **more):
    return Answer("chat", "small", request(prompt, "Be kind."), text, **more)


def run(name="run", result="found", task="Look it up"):
    turns = [
        Turn("user", task),
        Turn(
            "assistant",
            "",
            [Call("x9", "find", {"who": "a@b.org"})],
            model="m",
            timestamp="2025-01-01T00:00:01",
        ),
        Turn("tool", result, call_id="x9", timestamp="2025-01-01T00:00:03.5"),
        Turn("assistant", "Done", model="m", hidden_tokens=7),
    ]
    return list(steps("agent", name, "subject", turns))


def test_a_row_holds_the_request_and_only_the_lengths_of_its_answer():
    [row] = rows_of([answer(" Write  to\nann@example.com", thinking="one two three")])
    assert row == {
        "id": row["id"],
        "source": "sample",
        "task": "chat",
        "model": "small",
        "messages": request(" Write  to\n<EMAIL>", "Be kind."),
        "output_tokens": 5,
        "output_chars": 24,
        "thinking_tokens": 3,
        "group": hashlib.sha256(b"write to <email>").hexdigest()[:16],
    }


def test_samples_of_one_prompt_share_a_group_but_not_an_id():
    first, second = rows_of([answer(), answer()])
    assert first["group"] == second["group"]
    assert first["id"] != second["id"]


def test_empty_answers_and_long_requests_are_dropped_but_not_from_runs():
    long = "x" * (MAX_REQUEST_CHARS + 1)
    assert rows_of([answer(text=" "), answer(prompt=""), answer(prompt=long)]) == []
    assert len(rows_of(run(task=long))) == 2


def test_a_run_that_is_too_long_is_left_out_whole():
    assert run(task="x" * MAX_RUN_CHARS) == []


def test_a_step_sees_the_calls_and_cut_results_before_it():
    first, second = rows_of(run(result="y " * 3_005))
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "find", "arguments": '{"who": "<EMAIL>"}'},
    }
    assert second["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "y " * 3_000 + "\n[cut: 10 more characters]", "tool_call_id": "call_1"},
    ]
    assert [(row["step"], row["steps"], row.get("gap_s")) for row in (first, second)] == [
        (0, 2, None),
        (1, 2, 2.5),
    ]
    assert first["output_chars"] == len('{"name": "find", "arguments": {"who": "a@b.org"}}')
    assert (second["output_tokens"], second["thinking_tokens"]) == (8, 7)


def test_runs_on_one_subject_share_a_group():
    every = rows_of([*run("a", task="Find it"), *run("b", task="Please find it")])
    assert len({row["group"] for row in every}) == 1
    assert len({row["run"] for row in every}) == 2


def test_a_share_keeps_runs_whole():
    kept = rows_of([step for number in range(200) for step in run(str(number))], share=0.25)
    assert 30 < len(kept) / 2 < 70
    assert [row["step"] for row in kept] == [0, 1] * (len(kept) // 2)


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("to a.b+c@mail.example.org.", "to <EMAIL>."),
        ("(555) 010-4477, 1-800-555-0199 or +44 20 7946 0958", "<PHONE>, <PHONE> or <PHONE>"),
        ("key=sk-" + "ab" * 12, "key=<KEY>"),
        ("token " + "0f" * 20, "token <KEY>"),
        ("redis://app:hunter2@db.example.com", "redis://app:<KEY>@db.example.com"),
        (r"/home/ann/x C:\Users\bob\y", r"/home/<USER>/x C:\Users\<USER>\y"),
    ],
)
def test_details_are_scrubbed(text, scrubbed):
    assert scrub(text) == scrubbed


@pytest.mark.parametrize("text", ["2024-05-15 15:00", "3.14159265 + 1234567890", "@decorator", "9" * 40])
def test_dates_numbers_and_code_are_not(text):
    assert scrub(text) == text
