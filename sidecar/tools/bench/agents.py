"""The built-in agents. They share a system prompt, and each step adds an answer and a tool's result."""

import random
import secrets
from collections.abc import Sequence
from dataclasses import replace

from sidecar.tools.bench.workload import Request, Script, ScriptedStep

_STEPS = 6, 12  # the least and the most; the longest run fits a context of 8,192 tokens
_SYSTEM_TOKENS, _RESULT_TOKENS, _ANSWER_TOKENS = 1000, 500, 40
_TOOL_S = 0.25
_WORDS = ("the", "old", "red", "cat", "dog", "sea", "sky", "sun", "day", "car", "map", "key")  # a token each


def bundled_agents(count: int, seed: int) -> list[Script]:
    rng = random.Random(f"agents {seed}")

    def filler(tokens: int) -> str:
        return " ".join(rng.choices(_WORDS, k=tokens))

    def agent() -> Script:
        steps, turns = [], list[dict[str, str]]()
        for _ in range(rng.randint(*_STEPS)):
            turns.append(
                {"role": "user", "content": f"{filler(_RESULT_TOKENS)}\nTell a story with these words."}
            )
            body = {"system": system, "messages": list(turns), "max_tokens": _ANSWER_TOKENS, "temperature": 0}
            steps.append(ScriptedStep(_TOOL_S, body))
            turns.append({"role": "assistant", "content": filler(_ANSWER_TOKENS)})
        return Script(steps, is_run=True)

    system = filler(_SYSTEM_TOKENS)
    return [agent() for _ in range(count)]


def uncached(workload: Sequence[Request]) -> list[Request]:
    """The built-in agents with a new first word, so that no measurement gains from the one before."""
    word = secrets.token_hex(4)
    return [replace(each, body={**each.body, "system": f"{word} {each.body['system']}"}) for each in workload]
