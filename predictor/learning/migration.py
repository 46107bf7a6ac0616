"""Brings what version 1 of the store holds up to date.

That version knew a template by a hash of its letters, from which today's key cannot be worked out. So its
cell stays unclaimed until a request shows the template again.
"""

import re
import zlib

from predictor.features import COUNT_NAMES
from predictor.learning.calibration import Calibration, Row
from predictor.learning.kinds import Kind
from predictor.prompt import Prompt

EARLIER_BUNDLED_MODELS = ("34bf3af900dc84d2",)  # their fingerprints, the latest first

_TEXT_BITS = 12
_HEAD, _TAIL = 1 << _TEXT_BITS, 2 << _TEXT_BITS
_VERSION_1_OPTIONS = (1 << 24) - 1
_READ_CHARS, _SYSTEM_CHARS, _ASK_CHARS = 160, 64, 24
_find_digit = re.compile("[0-9]").search


def upgrade_row(row: Row) -> Row:
    match row:
        case [*account, cells] if len(account) == 3:
            options = [cell for cell in cells if not cell[0] & (_HEAD | _TAIL)]
            return [*account, options, [cell for cell in cells if cell not in options]]
    return row


def upgrade_counts(counts: bytes) -> bytes:
    """Zero is what each later count is for a lone question."""
    return counts.ljust(4 * len(COUNT_NAMES), b"\0")


def claim_templates(calibration: Calibration, kind: Kind, prompt: Prompt) -> None:
    turns, options = prompt.turns, kind.options & _VERSION_1_OPTIONS
    if turns and turns[0].role == "system":
        text, chars = turns[0].text, _SYSTEM_CHARS
    else:
        text, chars = turns[-1].text if turns else "", _ASK_CHARS
    head = _steady_start(text[:_READ_CHARS], chars)
    tail = _steady_start(text[: -_READ_CHARS - 1 : -1], chars)[::-1]
    calibration.claim(kind, options | _HEAD | _hash(head), kind.head)
    calibration.claim(kind, options | _TAIL | _hash(tail), kind.tail)


def _steady_start(text: str, chars: int) -> str:
    """Its first `chars`, without the words that hold a digit: nonces, ids, dates and times."""
    text = " ".join(text.split())
    start = 0
    while (digit := _find_digit(text, start)) and (start := text.rfind(" ", 0, digit.start()) + 1) < chars:
        rest = text[digit.end() :].partition(" ")[2]
        text = text[:start] + rest
    return text.rstrip()[:chars]


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) % (1 << _TEXT_BITS)
