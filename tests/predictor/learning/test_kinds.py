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


def test_a_key_fits_too_many_phrases_to_spell_one():
    phrases = ("".join(random.Random(seed).choices(string.ascii_letters, k=12)) for seed in range(20_000))
    assert len({kind(phrase).head for phrase in phrases}) <= 4096
