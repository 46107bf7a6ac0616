"""Reduces a request to what a forecast needs, reading a bounded part of it whatever its size.

Any change to what this file computes needs a new `FORMAT_VERSION`.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from predictor.history import History, history_of
from predictor.prompt import Prompt
from predictor.stated import find_stated_length
from predictor.window import BYTE_CLASSES, FIELD_BYTES, PADDING, build_window, count_bytes, hash_ngrams

COUNT_NAMES = (
    *BYTE_CLASSES,
    "other_bytes",
    "ask_chars",
    "ask_first_line_chars",
    "ask_last_line_chars",
    "ask_is_tool_result",
    "ask_is_prefill",
    "system_chars",
    "previous_ask_chars",
    "last_answer_chars",
    "mean_answer_chars",
    "longest_answer_chars",
    "turns",
    "stated_tokens",
    "stated_bound",
    "stated_items",
    "system_stated_tokens",
    "token_limit",
    "tools",
    "json_output",
    "thinking",
    "stop",
    # Format version 1 ends here. Its models still run, since each reads only as many counts as it knows.
    "thinks",  # outside an agent's loop, where thinking adds much less
    "effort",
    "thinking_budget",
    "forced_tool",
    *History._fields,
)
NO_STOP, STOP_AT_TEXT, STOP_AT_BLANK_LINE, STOP_AT_LINE = range(4)
EFFORTS: dict[str | None, int] = {"minimal": -1, "low": -1, "high": 1, "xhigh": 1, "max": 1}

_COUNTS = struct.Struct(f"<{len(COUNT_NAMES)}f")
_RECENT_TURNS = 12
_MOST_STOPS = 16
_LONGEST_LINE_CHARS = 1000
_MODEL_NAME_CHARS = 96
_LARGEST_LIMIT = 1 << 24
_ASK_END, _SYSTEM_END = FIELD_BYTES[0], FIELD_BYTES[0] + FIELD_BYTES[1]


class Features(NamedTuple):
    """At most a few kilobytes, hashable and picklable. As private as the prompt: n-grams reveal words."""

    ngrams: bytes  # little-endian int32 buckets
    counts: bytes  # little-endian float32, one for each of COUNT_NAMES
    model: str  # in lower case, without its publisher


class Outline(NamedTuple):
    """A prompt's features, but for the byte-level work on its window."""

    window: bytes
    figures: tuple[float, ...]  # the counts that follow those of the window's bytes
    model: str


# For each window, what `hash_ngrams` and `count_bytes` give.
Scanner = Callable[[Sequence[bytes]], list[tuple[bytes, list[int]]]]


def extract_features(prompt: Prompt) -> Features:
    window, figures, model = outline_of(prompt)
    return Features(hash_ngrams(window), _COUNTS.pack(*count_bytes(window), *figures), model)


def extract_many(outlines: Sequence[Outline], scan: Scanner) -> list[Features]:
    """The same features, with the byte-level work done for all the prompts at once."""
    scanned = scan([window for window, _, _ in outlines])
    return [
        Features(ngrams, _COUNTS.pack(*byte_counts, *figures), model)
        for (ngrams, byte_counts), (_, figures, model) in zip(scanned, outlines, strict=True)
    ]


def outline_of(prompt: Prompt) -> Outline:
    turns = prompt.turns
    ask_role, ask = turns[-1] if turns else ("user", "")
    system = turns[0].text if len(turns) > 1 and turns[0].role == "system" else ""
    previous_ask = last_answer = ""
    answer_chars = []
    for role, text in turns[-_RECENT_TURNS - 1 : -1]:
        if role == "user":
            previous_ask = text
        elif role == "assistant":
            last_answer = text
            answer_chars.append(len(text))

    window = build_window(ask, system, previous_ask, last_answer)
    ask_read = _text_of(window[:_ASK_END])
    history = history_of(prompt, ask_read)
    last_lines = ask[-_LONGEST_LINE_CHARS:].rstrip()
    figures = (
        len(ask),
        len(ask[:_LONGEST_LINE_CHARS].partition("\n")[0]),
        len(last_lines.rpartition("\n")[2]),
        ask_role == "tool",
        ask_role == "assistant",
        len(system),
        len(previous_ask),
        len(last_answer),
        sum(answer_chars) / (len(answer_chars) or 1),
        max(answer_chars, default=0),
        len(turns) - bool(system),
        *find_stated_length(ask_read),
        _stated_tokens(window[_ASK_END:_SYSTEM_END]),
        max(0, min(prompt.token_limit or 0, _LARGEST_LIMIT)),
        prompt.tool_count,
        prompt.json_output,
        0 if prompt.thinking is None else 1 if prompt.thinking else -1,
        _earliest_stop(prompt.stop[:_MOST_STOPS]),
        bool(prompt.thinking) and not history.action_share,
        EFFORTS.get(prompt.effort, 0) if prompt.thinking else 0,
        max(0, min(prompt.thinking_budget or 0, _LARGEST_LIMIT)) if prompt.thinking else 0,
        prompt.forced_tool,
        *history,
    )
    model = prompt.model[-_MODEL_NAME_CHARS:].rpartition("/")[2].lower()
    return Outline(window, figures, model)


@functools.lru_cache(maxsize=256)  # system prompts repeat
def _stated_tokens(field: bytes) -> float:
    return find_stated_length(_text_of(field)).tokens


def _text_of(field: bytes) -> str:
    return field.strip(PADDING).decode(errors="ignore")


def _earliest_stop(stops: tuple[str, ...]) -> int:
    if "\n" in stops:
        return STOP_AT_LINE
    if "\n\n" in stops:
        return STOP_AT_BLANK_LINE
    return STOP_AT_TEXT if stops else NO_STOP
