import random
import string
import uuid

import pytest

from predictor import Prompt, Turn
from predictor.learning.kinds import kind_of

RULES = "You are a careful coding agent. Read the files before you change them, and keep each answer brief."


def kind(system, ask="hello", **options):
    return kind_of(Prompt([Turn("system", system), Turn("user", ask)], "m", **options), "t")


@pytest.mark.parametrize(
    "form", ["{}\n", "x-billing: v=2.1; id={};\n", "[request {} at 2031-02-03T04:05:06] "]
)
def test_a_nonce_and_a_changing_end_leave_the_head(form):
    kinds = [kind(form.format(uuid.uuid4()) + RULES + f" Folder: {name}") for name in ("a", "bb", "ccc")]
    assert len({each.head for each in kinds}) == 1


def test_a_nonce_of_letters_leaves_the_tail():
    nonces = ["".join(random.Random(size).choices(string.ascii_letters, k=size)) for size in range(5, 40)]
    assert len({kind(f"Session {nonce}. {RULES}").tail for nonce in nonces}) == 1


def test_other_instructions_and_other_options_are_other_kinds():
    kinds = [
        kind(RULES),
        kind("把下面的话翻译成法语。"),
        kind(RULES, json_output=True),
        kind(RULES, token_limit=20),
    ]
    assert len({each.head for each in kinds}) == len({each.tail for each in kinds}) == 4
    assert kind(RULES, "one question") == kind(RULES, "another")


def test_no_letter_goes_into_a_key():
    def keys(name):
        return kind(f"You serve {name} alone.")[:-1], kind_of(Prompt([Turn("user", name)]), "t")

    assert keys("alice") == keys("bruno") == keys("constantinius")


def test_the_same_system_prompt_with_other_tools_is_another_application():
    assert kind(RULES, tool_count=3).head != kind(RULES, tool_count=4).head


def test_a_run_is_known_by_its_opening():
    def run(task, steps):
        turns = [
            Turn("system", RULES),
            Turn("user", task),
            *[Turn("assistant", "a"), Turn("tool", "b")] * steps,
        ]
        return kind_of(Prompt(turns), "t").run

    assert run("Fix it", 0) == 0 != run("Fix it", 1) == run("Fix it", 9) != run("Bin it", 9)
