"""What the mock answers to each prompt. The client works it out too, and so can check every byte."""

import re

QUICK, SLOW = "quick:latest", "slow:latest"  # one brings the numbers; the other's answers are worth pausing
SLOW_TOKEN_S = 0.05
PROMPT_TOKENS = 30

_ASKED = re.compile(r"Write (\d+) words about number (\d+)\.")
_AWKWARD = ("\n", " é", ' "error"', " ", " <日本>")  # each takes another path through a pause or a parser


def prompt(number: int, length_tokens: int) -> str:
    return f"Write {length_tokens} words about number {number}."


def answer(number: int, length_tokens: int) -> list[str]:
    """Most tokens name their request and their place, so none can be moved, repeated or lost unseen."""
    return [
        f" {number}.{place}" if (number + place) % 7 else _AWKWARD[(number + place) % len(_AWKWARD)]
        for place in range(length_tokens)
    ]


def answer_to(text: str) -> list[str]:
    asked = _ASKED.search(text)
    assert asked, "the proxy sent a prompt that no client wrote"
    return answer(int(asked[2]), int(asked[1]))
