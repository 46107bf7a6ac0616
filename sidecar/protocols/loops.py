"""Tells a model that repeats itself from one that writes a table, a list or code."""

# Rows and items differ somewhere, if only in a number, so nothing but an exact repetition counts.
_MIN_CHARS, _MIN_REPEATS = 500, 4
KEPT_CHARS = 4096  # of an answer's end; this bounds the length of what can be seen to repeat


def ends_in_a_loop(text: str) -> bool:
    """Whether it ends with one passage over and over. Anything new at its end lifts the verdict."""
    backwards = text[::-1]  # `rfind` is quadratic on text that nearly repeats
    period = backwards.find(backwards[:_MIN_CHARS], 1)
    return period > 0 and backwards.startswith(backwards[:period] * _MIN_REPEATS)
