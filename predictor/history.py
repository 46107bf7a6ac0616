"""What a conversation's latest turns say of its next answer, in terms that hold for any application."""

import functools
import re
from collections.abc import Sequence
from enum import IntEnum
from itertools import takewhile
from math import exp, log1p
from typing import NamedTuple

from predictor.prompt import RECENT_TURNS, Prompt


class Action(IntEnum):
    """What an answer did. Each application names its tools in its own way, but with much the same verbs."""

    NONE = 0
    OTHER = 1
    SEARCH = 2
    READ = 3
    RUN = 4
    WRITE = 5
    PLAN = 6


class History(NamedTuple):
    """Lengths are geometric means, and 0 if no recent answer is of that sort."""

    action: int = Action.NONE  # of the last answer
    action_repeats: int = 0
    action_share: float = 0.0  # of the recent answers, those that used a tool
    action_failed: bool = False
    steps_since_words: int = 0  # since an answer that used no tool
    writes: int = 0
    results: int = 0  # turns since the last answer
    results_chars: int = 0
    results_over_typical: float = 0.0
    second_last_answer_chars: int = 0
    typical_answer_chars: float = 0.0
    after_same_tool_chars: float = 0.0  # of the answers that followed the tool that has just returned
    after_like_ask_chars: float = 0.0  # of those that followed about as much text as this one does


_VERBS = {
    Action.PLAN: "todo plan task think",
    Action.WRITE: "write edit create update patch replace insert modify set send book cancel delete apply",
    Action.SEARCH: "search grep rg glob find list ls query lookup",
    Action.READ: "read get view open cat head tail nl fetch show",
    Action.RUN: "bash shell run exec execute command terminal python pytest make npm git",
}
_ACTION_OF = {verb: action for action, verbs in _VERBS.items() for verb in verbs.split()}
_find_words = re.compile("[A-Z]?[a-z]+").findall
_find_command = re.compile(r"```(?:bash|sh|shell)\n(?:cd \S+ && )?([a-z]+)").search
_FAILURES = ("error", "traceback", "fail", "not found", "no such", "denied")
_find_bad_code, _find_bad_status = (re.compile(f"{word}[>:= ]+[1-9]").search for word in ("code", "status"))
_COMMAND_CHARS = 2000
_NO_HISTORY = History()


def history_of(prompt: Prompt, ask: str) -> History:
    """`ask` is the part of the last turn that a forecast reads, in lower case."""
    if len(prompt.turns) < 3:
        return _NO_HISTORY
    turns = prompt.turns[-RECENT_TURNS:]
    calls = [*[""] * RECENT_TURNS, *prompt.calls][-len(turns) :]
    # For each answer: its length, its tool, and the length of all that it answered.
    chars: list[int] = []
    tools: list[str] = []
    asks: list[int] = []
    asked = results = 0
    for (role, text), call in zip(turns, calls, strict=True):
        if role == "assistant":
            if (
                not call
                and text.endswith("```")
                and (command := _find_command(text, max(len(text) - _COMMAND_CHARS, 0)))
            ):
                call = command[1]
            if results or not chars:
                chars.append(len(text))
                tools.append(call)
                asks.append(asked)
            else:  # the Responses API gives an answer's text and each of its calls as items of their own
                chars[-1], tools[-1] = chars[-1] + len(text), call
            asked = results = 0
        elif role != "system":
            asked, results = asked + len(text), results + 1
    if not chars:
        return _NO_HISTORY
    logs, tool, latest_first = list(map(log1p, chars)), tools[-1], tools[::-1]
    actions = list(map(_action, latest_first))
    return History(
        actions[0],
        len(list(takewhile(tool.__eq__, latest_first))),
        1 - tools.count("") / len(tools),
        prompt.tool_failed or bool(tool and _tells_of_failure(ask)),
        latest_first.index("") if "" in tools else len(tools),
        actions.count(Action.WRITE),
        results,
        asked,
        asked / _typical(list(map(log1p, asks))),
        chars[-2] if len(chars) > 1 else 0,
        _typical(logs),
        _typical([each for each, before in zip(logs[1:], tools, strict=False) if before == tool]),
        _typical([each for each, size in zip(logs, asks, strict=True) if asked < 2 * size < 4 * asked]),
    )


def _tells_of_failure(result: str) -> bool:
    """Several times as quick as one pattern."""
    return any(map(result.__contains__, _FAILURES)) or bool(
        _find_bad_code(result) or _find_bad_status(result)
    )


def _typical(logs: Sequence[float]) -> float:
    return exp(sum(logs) / len(logs)) if logs else 0.0


@functools.lru_cache(maxsize=256)
def _action(tool: str) -> Action:
    verbs = (word.lower() for word in _find_words(tool))
    return next(
        (_ACTION_OF[verb] for verb in verbs if verb in _ACTION_OF), Action.OTHER if tool else Action.NONE
    )
