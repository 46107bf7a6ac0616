"""How many requests an engine is given at once: those that it runs, and a few that wait inside it.

An engine may run out of seats, of KV memory or of time for prefills. Each shows in the same way, as a queue
of its own, and only that is taken as evidence that it is full. While requests are held back, that queue is
never left empty. So the engine is never starved, and the evidence never goes stale.
"""

import math

_QUEUE_S = 0.5  # of the engine's starts; they must last from one reading to the next
_RATE_MEMORY_S = 2.0
_RAMP = 3  # for each reading that finds its queue empty while requests are held back
_NEARLY_ALL = 0.97  # an engine counts after a step, when the sequences that it ended have gone
_MAX_LIMIT = 2**16


class ConcurrencyLimit:
    def __init__(self, first_guess: int, seats: int | None = None) -> None:
        self.seats = seats  # the most that it runs, if it has been seen to stop there
        self.is_binding = False  # the engine has a queue, or had one when we began to hold back
        self.peak = 0  # the most that it has run
        self._first_guess = first_guess
        self._starts_per_s = 0.0
        self._running = self._waiting = self._step = 0
        self._read_s = -math.inf
        self.limit = self._resting_limit()

    @property
    def spare(self) -> int:
        """How many should wait in the engine."""
        return 1 + int(self._starts_per_s * _QUEUE_S)

    def read(self, running: int, waiting: int, *, sent: int, ended: float, now_s: float) -> None:
        """`sent` are in flight, by our own count. `ended` have ended since the last reading."""
        starts = max(running - self._running + ended, 0)
        self._learn_rate(starts, now_s)
        # A reading may catch requests between their arrival and the next step, which is no queue.
        has_queue = waiting > 0 if self.is_binding else self._waiting > 0 and waiting > starts
        if has_queue and 0 < _NEARLY_ALL * self.peak <= running <= min(self.peak, self._running):
            self.seats = self.peak
        elif self.seats and running > self.seats:
            self.seats = None
        self._running, self._waiting, self.peak = running, waiting, max(self.peak, running)

        if has_queue:
            self.is_binding, self._step = True, 0
            self.limit = max(running, sent - waiting) + self.spare  # some are still on their way to it
        elif sent < self.limit:
            self.is_binding, self._step = False, 0
            self.limit = max(self._resting_limit(), sent + self.spare)
        elif self.seats and running + waiting < sent and not ended:
            return  # it has yet to count what we sent, since its gauges move only after a step
        elif not waiting:
            self._step = _RAMP * self._step or self.spare
            self.limit = min(sent + self._step, _MAX_LIMIT)
        else:  # too few to be a queue, though every reading may catch some
            self.limit = max(self.limit, sent - waiting + self.spare)

    def _resting_limit(self) -> int:
        """What a burst may send before the next reading."""
        return self.seats + self.spare if self.seats else max(self._first_guess, self.peak + self.spare)

    def _learn_rate(self, starts: float, now_s: float) -> None:
        kept = math.exp((self._read_s - now_s) / _RATE_MEMORY_S)
        self._starts_per_s, self._read_s = self._starts_per_s * kept + starts / _RATE_MEMORY_S, now_s
