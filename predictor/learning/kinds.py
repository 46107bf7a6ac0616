"""Sorts requests into the kinds that calibration tells apart.

An application is known by its tools and by either end of its template, since clients put nonces at one end
and documents at the other. Its keys go to disk and to Redis, so no letter goes into them: only the lengths
of the words, modulo 8. Any change to these keys needs a new version of the store.
"""

import functools
import re
import zlib
from collections.abc import Iterable
from itertools import filterfalse, islice
from typing import NamedTuple

from predictor.features import EFFORTS
from predictor.prompt import Prompt, Turn

_READ_CHARS, _ASK_CHARS = 160, 80
_SYSTEM_WORDS, _ASK_WORDS = 12, 4  # a template is a smaller part of a user's turn
_HEAD, _TAIL = 1 << 32, 2 << 32
_find_digit = re.compile("[0-9]").search


class Kind(NamedTuple):
    """`options`, `head` and `tail` are keys in one space, and the last two depend on the first."""

    model: str
    tenant: str
    options: int
    head: int
    tail: int
    run: int = 0  # a hash of a conversation's opening, which calibration never writes down; 0 at its start


def kind_of(prompt: Prompt, tenant: str) -> Kind:
    options = (
        prompt.forced_tool << 12
        | EFFORTS.get(prompt.effort, 0) % 3 << 10
        | min(prompt.token_limit or 0, 1 << 30).bit_length() << 5
        | (None, False, True).index(prompt.thinking) << 3
        | bool(prompt.tool_count) << 2
        | prompt.json_output << 1
        | bool(prompt.stop)
    ) << 14
    turns, seed = prompt.turns or [Turn("user", "")], options + prompt.tool_count
    (role, opening), text = turns[0], turns[-1].text
    if role == "system":
        text, opening = opening, turns[len(turns) > 1].text
        head, tail = _cached_shapes(text[:_READ_CHARS], text[-_READ_CHARS:], _SYSTEM_WORDS, seed)
    else:
        head, tail = _shapes(text[:_ASK_CHARS], text[-_ASK_CHARS:], _ASK_WORDS, seed)
    run = hash((len(opening), opening[:_READ_CHARS], opening[-_READ_CHARS:])) if len(turns) > 2 else 0
    return Kind(prompt.model, tenant, options, _HEAD | head, _TAIL | tail, run)


def _shapes(start: str, end: str, count: int, seed: int) -> tuple[int, int]:
    return _shape(_words(start), count, seed), _shape(reversed(_words(end)), count, seed)


_cached_shapes = functools.lru_cache(maxsize=256)(_shapes)


def _words(text: str) -> list[str]:
    """Chinese and Japanese have no spaces, so their clauses stand in for words."""
    return (text if text.isascii() else text.replace("，", " ").replace("。", " ")).split()


def _shape(words: Iterable[str], count: int, seed: int) -> int:
    """Words that hold a digit are passed over: they are nonces, ids, dates and times."""
    steady = islice(filterfalse(_find_digit, words), count)
    return zlib.crc32(bytes([len(word) & 7 for word in steady]), seed)
