"""Finds how many sequences an engine will run at once, which none of them reports."""

import math

_NEARLY_ALL = 0.97  # an engine counts after a step, when the sequences that it ended have gone
_READINGS_TO_BELIEVE = 2
_PEAK_MEMORY_S = 60.0
_FIRST_REST_S, _REST_GROWTH, _MAX_REST_S = 2.0, 4.0, 300.0
_BOLD_STEP, _MAX_LIMIT = 32, 2**16
_PROMPT_DECAY, _MUCH_SHORTER = 0.9, 0.25


class ConcurrencyLimit:
    """It is at its limit when requests wait in it while it runs as many as it ever has.

    A long prefill can look the same, so a limit is tested again: soon, and then ever more rarely.
    """

    def __init__(self, first_guess: int, known_limit: int | None = None) -> None:
        self.limit, self.found = known_limit or first_guess, known_limit or 0
        self._first_guess = first_guess
        self._peak = self._stuck_readings = 0
        self._peak_until_s = self._test_at_s = -math.inf
        self._rest_s = _FIRST_REST_S
        self._prompt_tokens = self._found_with_tokens = 0.0  # typical now, and when the limit was found

    def started(self, prompt_tokens: int) -> None:
        """A limit that long prompts met says little about short ones."""
        self._prompt_tokens += (1 - _PROMPT_DECAY) * (prompt_tokens - self._prompt_tokens)
        if self._prompt_tokens < _MUCH_SHORTER * self._found_with_tokens:
            self._test_at_s, self._rest_s, self._found_with_tokens = -math.inf, _FIRST_REST_S, 0.0

    def read(self, running: int, waiting: int, now_s: float, *, full: bool, counted: bool = False) -> None:
        """`full`: the limit is holding requests back. `counted`: the figures are the engine's own."""
        stuck = waiting > 0 and running > 0 and _NEARLY_ALL * self._peak <= running <= self._peak
        self._stuck_readings = self._stuck_readings + 1 if stuck else 0
        if running >= self._peak or now_s > self._peak_until_s:
            self._peak, self._peak_until_s = running, now_s + _PEAK_MEMORY_S

        if self._stuck_readings >= _READINGS_TO_BELIEVE and self._peak < self.limit:
            again = self._peak == self.found
            self._rest_s = min(self._rest_s * _REST_GROWTH, _MAX_REST_S) if again else _FIRST_REST_S
            self.limit = self.found = self._peak
            self._test_at_s, self._found_with_tokens = now_s + self._rest_s, self._prompt_tokens
        elif now_s >= self._test_at_s and full and 2 * running >= self.limit and not waiting:
            # Whatever is too much waits in the engine, out of order.
            step = max(self.limit // 8, 1 if running <= self.found else min(self.limit, _BOLD_STEP))
            if counted and not self.found and running > self._first_guess:
                step = self.limit  # it is no small engine, and the next default is four times the guess
            self.limit = min(self.limit + step, _MAX_LIMIT)
