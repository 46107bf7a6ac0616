"""An engine's recent time between tokens. Every sequence in a batch has the same, so a few tell it."""

import itertools
import math
from collections import deque
from collections.abc import Reversible

from policies.job import Job

_INTERVAL_S, _MEMORY_S = 0.1, 1.0
_CLEAR_TOKENS = 8
_MIN_TOKEN_S = 1e-6  # an answer can take less than one tick of the clock
_WATCHED = 2  # of the oldest, and of the newest. The quickest counts: a slow reader holds its stream back
_STALLS_KEPT = 32


class InterTokenLatency:
    def __init__(self) -> None:
        self.token_s: float | None = None
        self.best_token_s = math.inf  # with no prefill in the way
        self._clear_tokens = self._clear_s = 0.0
        self._stalled = False
        self._watched: dict[Job, float] = {}
        self._looked_s = -math.inf
        self._tokens = self._seconds = 0.0

    def look(self, decoding: Reversible[Job], now_s: float, *, prefilling: bool) -> None:
        self._stalled |= prefilling
        if (elapsed_s := now_s - self._looked_s) < _INTERVAL_S:
            return
        if self._watched:
            tokens = max(job.progress.tokens - before for job, before in self._watched.items())
            self.learn(max(tokens, 0.0), elapsed_s, stalled=self._stalled)
        ends = (itertools.islice(each, _WATCHED) for each in (decoding, reversed(decoding)))
        self._watched = {job: job.progress.tokens for job in itertools.chain(*ends)}
        self._looked_s, self._stalled = now_s, prefilling

    def learn(self, tokens: float, seconds: float, *, stalled: bool = False) -> None:
        kept = math.exp(-seconds / _MEMORY_S)
        self._tokens, self._seconds = self._tokens * kept + tokens, self._seconds * kept + seconds
        self.token_s = max(self._seconds / max(self._tokens, 1.0), _MIN_TOKEN_S)
        if not stalled:
            self._clear_tokens, self._clear_s = self._clear_tokens + tokens, self._clear_s + seconds
        if self._clear_tokens >= _CLEAR_TOKENS:
            self.best_token_s = min(self.best_token_s, self._clear_s / self._clear_tokens)
            self._clear_tokens = self._clear_s = 0.0

    def forget(self, job: Job) -> None:
        self._watched.pop(job, None)


class Stalls:
    """The latest prefills. A short answer feels a few of them long before the mean latency does."""

    def __init__(self) -> None:
        self._ended: deque[tuple[float, float]] = deque(maxlen=_STALLS_KEPT)  # when, and how long it took

    def add(self, seconds: float, now_s: float) -> None:
        self._ended.append((now_s, seconds))

    def within_s(self, window_s: float, now_s: float) -> float:
        since_s = now_s - window_s
        return sum(min(seconds, at_s - since_s) for at_s, seconds in self._ended if at_s > since_s)
