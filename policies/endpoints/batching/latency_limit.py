"""For an engine with no metrics: finds the concurrency past which more only slows each token.

Whole answers are the only evidence, so this works for unstreamed ones too. It changes nothing until tokens
are much slower than they have been. It then halves the limit for as long as throughput holds, and now and
then tries twice as many.
"""

import math
from dataclasses import dataclass

_SUSPECT_SLOWDOWN, _SUSPECT_AT_A_LIMIT = 3.0, 1.5
_SAME_THROUGHPUT = 0.88  # the ratio within which two rounds cannot be told apart
_MIN_ANSWERS, _MIN_TOKENS = 64, 16
_PROMPT_TOKENS_PER_TOKEN = 40
_FIRST_REST_S, _MAX_REST_S = 30.0, 600.0
_FORGETTING = 1.005  # of the best time for a token, for each round


@dataclass(slots=True)
class _Round:
    began_s: float
    answers: int = 0
    tokens: float = 0.0
    busy_s: float = 0.0  # summed over answers


class LatencyLimit:
    def __init__(self) -> None:
        self.limit = math.inf
        self._round: _Round | None = None
        self._best_token_s = math.inf
        self._before: tuple[float, float] | None = None  # during a trial: the last limit, and its throughput
        self._try_at_s, self._rest_s = -math.inf, _FIRST_REST_S
        self._last_went_down = False

    def learn(self, prompt_tokens: float, tokens: float, seconds: float, running: int, now_s: float) -> None:
        """An answer is whole. `running` counts the others."""
        if tokens >= _MIN_TOKENS:
            self._best_token_s = min(self._best_token_s, seconds / tokens)
        if running > self.limit or (not running and self.limit > 1):  # still draining, or not loaded at all
            self._round = None
        elif (round_ := self._round) is None:
            self._round = _Round(now_s)
        else:
            round_.answers += 1
            round_.tokens += tokens + prompt_tokens / _PROMPT_TOKENS_PER_TOKEN
            round_.busy_s += seconds
            if round_.answers >= max(_MIN_ANSWERS, running) and now_s > round_.began_s and round_.tokens:
                self._round = _Round(now_s)
                self._judge(round_, running + 1, now_s)

    def _judge(self, round_: _Round, concurrency: int, now_s: float) -> None:
        throughput, limit = round_.tokens / (now_s - round_.began_s), self.limit
        self._best_token_s *= _FORGETTING
        if before := self._before:
            self._before, went_down = None, limit < before[0]
            kept_up = throughput >= _SAME_THROUGHPUT * before[1]
            gained = _SAME_THROUGHPUT * throughput > before[1]
            if kept_up if went_down else gained:
                self._rest_s = _FIRST_REST_S
                self._try(concurrency, throughput, down=went_down)
            else:
                self.limit, self._try_at_s = before[0], now_s + self._rest_s
                self._rest_s = min(2 * self._rest_s, _MAX_REST_S)
        elif now_s >= self._try_at_s:
            binds = concurrency >= 0.8 * limit
            suspect = _SUSPECT_AT_A_LIMIT if binds else _SUSPECT_SLOWDOWN
            slow = round_.busy_s / round_.tokens > suspect * self._best_token_s
            if binds or slow:
                self._try(concurrency, throughput, down=slow and not (binds and self._last_went_down))

    def _try(self, concurrency: int, throughput: float, *, down: bool) -> None:
        self._last_went_down = down
        if down and concurrency == 1:
            return
        self._before = self.limit, throughput
        self.limit = math.ceil(min(concurrency, self.limit) / 2) if down else 2 * self.limit
