import json
from pathlib import Path

import pytest

from sidecar.protocols.loops import KEPT_CHARS, ends_in_a_loop

OPENING = "Here is what I found, after looking at each of the cases in turn. "
PARAGRAPH = " ".join(f"Wait, step {number} may be wrong." for number in range(25))


def ever_loops(text):
    return any(ends_in_a_loop(text[max(end - KEPT_CHARS, 0) : end]) for end in range(0, len(text) + 1, 7))


@pytest.mark.parametrize("passage", ["a", "\n", " ha", "I am sorry. ", "我不知道。", PARAGRAPH])
def test_a_passage_over_and_over_is_a_loop_until_something_new_comes(passage):
    text = OPENING + passage * max(1000 // len(passage), 4)
    assert ends_in_a_loop(text)
    assert ends_in_a_loop(text + passage[: len(passage) // 2])
    assert not ends_in_a_loop(text + " So the answer")


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {row} | yes | none | 0.00 |\n" for row in range(300)),
        "".join(f"{item}. Check that the door is locked.\n" for item in range(200)),
        json.dumps([{"id": number, "tags": [], "active": True} for number in range(200)], indent=2),
        "| Name | Notes |\n|" + "-" * 200 + "|" + "-" * 200 + "|\n",
        "0 0 0 0 0 0 0 0 0 0\n" * 10 + "That is the grid.",
        f"{PARAGRAPH}\nAnd again, as you asked:\n{PARAGRAPH}",
        Path(json.__file__).with_name("encoder.py").read_text(),
        "",
    ],
    ids=["table", "list", "records", "rule", "grid", "quotation", "code", "nothing"],
)
def test_ordinary_repetition_is_not(text):
    assert not ever_loops(text)
