"""The prompts that an engine has been sent and has not yet answered with a token."""

import math

from policies.job import Job

_DECAY = 0.95  # for each first token
_PRIOR_S_PER_TOKEN, _PRIOR_TOKENS = 1 / 50_000, 16.0  # quick, so that no engine is starved while we learn
_MIN_WINDOW_S = 0.15  # of prompts that a prefill worker is given at a time; the rest wait here, in order
_FORGETTING = 1.05  # of the quickest first token, for each one that had none ahead of it
_SPREAD_DECAY, _QUEUED_DECAY = 0.98, 0.8  # for each first token


class Prefills:
    """Holds streams only, since nothing shows when an unstreamed answer's prefill is over."""

    def __init__(self) -> None:
        self._tokens: dict[Job, float] = {}  # oldest first
        self._sum_tokens = 0.0
        self._last_end_s = -math.inf
        self._quickest_s, self._quickest_tokens = math.inf, 0.0
        self.queued_s = 0.0  # how long a prompt has lately waited in the engine for others
        self._spread_s = 0.0  # how much later a prompt may be sent, and still be answered first
        self._learned_tokens, self._learned_s = _PRIOR_TOKENS, _PRIOR_TOKENS * _PRIOR_S_PER_TOKEN

    def __len__(self) -> int:
        return len(self._tokens)

    def __contains__(self, job: Job) -> bool:
        return job in self._tokens

    @property
    def s_per_token(self) -> float:
        return self._learned_s / self._learned_tokens

    @property
    def is_learned(self) -> bool:
        return self._quickest_s < math.inf

    @property
    def window_s(self) -> float:
        """The backlog that keeps it busy until we next hear from it, however far away it is.

        First tokens that come out of order, as a hosted API's do, were not waiting for one another.
        """
        if not self.is_learned:
            return 2 * _MIN_WINDOW_S
        round_trip_s = self._round_trip_s(self._quickest_s, self._quickest_tokens)
        return max(_MIN_WINDOW_S, 2 * (round_trip_s + self._spread_s))

    @property
    def oldest_sent_s(self) -> float:
        return next((job.state.started_s or 0.0 for job in self._tokens), math.inf)

    def backlog_s(self, now_s: float) -> float:
        if not self._tokens:
            return 0.0
        oldest, tokens = next(iter(self._tokens.items()))
        s_per_token = self.s_per_token
        return self._sum_tokens * s_per_token - min(now_s - self._began_s(oldest), tokens * s_per_token)

    def add(self, job: Job, cached_tokens: int) -> None:
        self._tokens[job] = tokens = max(job.prompt_tokens - cached_tokens, 1)
        self._sum_tokens += tokens

    def discard(self, job: Job) -> None:
        self._sum_tokens -= self._tokens.pop(job, 0.0)

    def first_token(self, job: Job, step_s: float | None, now_s: float, *, queueing: bool) -> None:
        """`queueing`: the engine reports a queue, which it may have reordered."""
        oldest, started_s = next(iter(self._tokens)), job.state.started_s or 0.0
        lead_s = 0.0 if queueing else started_s - (oldest.state.started_s or 0.0)
        self._spread_s = max(self._spread_s * _SPREAD_DECAY, lead_s)
        tokens, seconds = self._tokens[job], now_s - self._began_s(job)
        if step_s is not None:  # any more than this was a wait for a place in the batch
            seconds = min(seconds, step_s * (2 + tokens / 4))
        self.queued_s += (1 - _QUEUED_DECAY) * (now_s - started_s - seconds - self.queued_s)
        self._learned_tokens = self._learned_tokens * _DECAY + tokens
        self._learned_s = self._learned_s * _DECAY + seconds
        if self._began_s(job) == started_s and job is oldest:
            self._quickest_s *= _FORGETTING  # never from a backlog, which the window would then feed
        quickest_s = self._round_trip_s(self._quickest_s, self._quickest_tokens)
        if self._round_trip_s(now_s - started_s, tokens) < quickest_s:
            self._quickest_s, self._quickest_tokens = max(now_s - started_s, 0.001), tokens
        self._last_end_s = now_s
        self.discard(job)

    def _round_trip_s(self, first_token_s: float, tokens: float) -> float:
        """Without the prompt's own time."""
        return max(first_token_s - tokens * self.s_per_token / 2, 0.0)

    def _began_s(self, job: Job) -> float:
        return max(job.state.started_s or 0.0, self._last_end_s)
