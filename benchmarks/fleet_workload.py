"""Conversations that share long system prompts, as a fleet behind several applications sees them.

There are 16 system prompts of 1,500 to 3,000 tokens, and the nth is used 1/n as often as the first.
Conversations begin at random and have 1 to 5 turns, at least 4 s and on average 6 s apart. A turn adds 100
to 500 tokens and asks for 20 to 80 words. It repeats the history, with the answers that the simulated model
gives.
"""

import random
from collections.abc import Iterator

from sidecar.protocols import read_prompt
from sidecar.tools.bench.workload import Request
from sidecar.tools.demo import answers

_SYSTEM_PROMPTS = 16
_MOST_TURNS = 5
_LEAD_S = 60.0  # conversations begin this long before the run, so that it starts at its full rate
# Each is one token, and with its space about four bytes, like a token of English.
_TEXT = (
    "a an the of to in on at by it is was has for and but not new old day way use set run log file user data"
)
_WORDS = _TEXT.split()


def shared_prefix_workload(rate_per_s: float, duration_s: float, seed: int) -> list[Request]:
    rng = random.Random(seed)
    systems = [_filler(rng, 1500, 3000) for _ in range(_SYSTEM_PROMPTS)]
    popularity = [1 / rank for rank in range(1, _SYSTEM_PROMPTS + 1)]
    conversations_per_s = rate_per_s / ((1 + _MOST_TURNS) / 2)
    requests: list[Request] = []
    start_s = -_LEAD_S
    while (start_s := start_s + rng.expovariate(conversations_per_s)) < duration_s:
        [system] = rng.choices(systems, popularity)
        requests += (turn for turn in _conversation(rng, system, start_s) if 0 <= turn.arrival_s < duration_s)
    return sorted(requests, key=lambda request: request.arrival_s)


def _conversation(rng: random.Random, system: str, arrival_s: float) -> Iterator[Request]:
    messages = [{"role": "system", "content": system}]
    for _ in range(rng.randint(1, _MOST_TURNS)):
        question = f"{_filler(rng, 100, 500)}\nSum this up in {rng.randint(20, 80)} words."
        messages.append({"role": "user", "content": question})
        body = {"messages": messages.copy()}
        yield Request(arrival_s, body)
        messages.append({"role": "assistant", "content": answers.answer(read_prompt(body)).text})
        arrival_s += 4 + rng.expovariate(1 / 2)


def _filler(rng: random.Random, least_tokens: int, most_tokens: int) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(least_tokens, most_tokens)))
