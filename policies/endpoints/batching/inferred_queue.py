"""For a server with no metrics: whether its streams wait for one another, or only take their own time.

A slow first token proves nothing, since the cause may be a long prompt, a cold load, hidden thinking or
distance. So a stream counts as queued only if it has waited far longer than any that had a seat, no later
one has passed it, and the server streams as many as it ever has.
"""

import math

_PATIENCE = 3.0  # times the longest that a first token has lately taken with a seat free
_MIN_SEATED_S = 0.15
_DECAY = 0.99  # for each first token
_NEARLY_ALL = 0.9


class InferredQueue:
    def __init__(self, seats: int | None) -> None:
        self.exists = seats is not None  # or would, if more were sent
        self.seats = seats or 0  # the most streams that have been past their first token at once
        self._full_s = -math.inf  # when it last streamed nearly that many
        self._newest_answered_s = -math.inf  # when that stream was sent
        self._seated_s = _MIN_SEATED_S

    def count(self, streaming: int, now_s: float) -> None:
        """Call before the count falls."""
        if streaming >= _NEARLY_ALL * self.seats:
            self._full_s = now_s

    def first_token(self, sent_s: float, streaming: int, now_s: float) -> None:
        """`streaming` includes this one."""
        if is_new_seat := streaming > self.seats:
            self.seats, self.exists = streaming, False
        # With a seat from the start, this one would have taken between these two times.
        least_s, most_s = now_s - (sent_s if is_new_seat else max(sent_s, self._full_s)), now_s - sent_s
        forgotten_s = min(self._seated_s, max(self._seated_s * _DECAY, most_s))
        self._seated_s = max(forgotten_s, least_s, _MIN_SEATED_S)
        self._newest_answered_s = max(self._newest_answered_s, sent_s)

    def judge(self, oldest_sent_s: float, streaming: int, now_s: float) -> None:
        """`oldest_sent_s` is that of the streams with no token yet, and infinite if there are none."""
        self.count(streaming, now_s)
        patience_s = _PATIENCE * self._seated_s
        was_passed = self._newest_answered_s > oldest_sent_s + self._seated_s
        if was_passed or now_s - max(oldest_sent_s, self._full_s) > patience_s:  # a free seat did not help
            self.exists = False
        elif self.seats and self._full_s == now_s and now_s - oldest_sent_s > patience_s:
            self.exists = True
