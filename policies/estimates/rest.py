"""How long an answer will be, once it has shown more than its prompt did.

The figures are fitted by `python -m benchmarks.revision_accuracy`.
"""

import math
from typing import NamedTuple

from policies.estimates.length import Length

_UNLIMITED_TOKENS = 16_384


class Rest(NamedTuple):
    """The tokens that are left, as multiples of the square root of the forecast's median.

    A power that is fitted too, or a term for the tokens so far, does far worse on traffic of another kind.
    """

    p10: float
    p50: float
    p90: float

    def length(self, forecast: Length, written_tokens: float) -> Length:
        p10, p50, p90 = (each * unit_tokens(forecast) for each in self)
        mean = math.inf  # `Length` lowers it to that of its own curve
        return Length(p10, p50, p90, mean, forecast.limit, written_tokens)


AFTER_THINKING = Rest(0.22, 5.66, 19.02)
IN_A_CALL = Rest(3.61, 5.47, 23.19)


def unit_tokens(forecast: Length) -> float:
    return math.sqrt(max(forecast.median, 1.0))


def endless(forecast: Length, written_tokens: float, room_tokens: float | None) -> Length:
    """Runs to the request's limit, or until it fills the `room_tokens` that its context leaves for it."""
    if room_tokens is None or room_tokens <= written_tokens:  # an engine can shift its context
        room_tokens = written_tokens + (
            _UNLIMITED_TOKENS if forecast.limit == math.inf else 2 * forecast.limit
        )
    left = room_tokens - written_tokens
    return Length(left, left, left, left, forecast.limit, written_tokens)
