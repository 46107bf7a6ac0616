"""A split job's two halves, as each backend's `Endpoint` accounts for them."""

import math

from policies.endpoints.batching.prefills import Prefills
from policies.job import Job

_LONG_S, _LONG_TOKENS = 1.0, 16_384  # so long a prompt may not take the pool's last free worker
_DECAY = 0.95  # for each transfer
_MEMORY_S = 60.0  # or one slow transfer would rule out the splits that could correct it
# A transfer's fixed cost, a round trip and a step, is taken to be that of moving this many tokens.
_OVERHEAD_TOKENS, _PRIOR_S_PER_TOKEN = 4000, 5e-6


class RemotePrefills(Prefills):
    """The prompts that a prefill worker has in hand."""

    def __init__(self) -> None:
        super().__init__()
        self._long: set[Job] = set()

    @property
    def holds_long(self) -> bool:
        return bool(self._long)

    def would_be_long(self, job: Job, cached_tokens: int) -> bool:
        tokens = job.prompt_tokens - cached_tokens
        return tokens >= _LONG_TOKENS or tokens * self.s_per_token >= _LONG_S

    def add(self, job: Job, cached_tokens: int) -> None:
        super().add(job, cached_tokens)
        if self.would_be_long(job, cached_tokens):
            self._long.add(job)

    def discard(self, job: Job) -> None:
        super().discard(job)
        self._long.discard(job)


class Transfers:
    """How long a backend takes from being handed a prompt's KV cache to its first token."""

    def __init__(self) -> None:
        self._began_s: dict[Job, float] = {}
        self._tokens = self._seconds = self._trusted_until_s = 0.0
        self._forget()

    def __len__(self) -> int:
        return len(self._began_s)

    def expected_s(self, tokens: float, now_s: float) -> float:
        if now_s > self._trusted_until_s:
            self._forget()
        return (tokens + _OVERHEAD_TOKENS) * self._seconds / self._tokens

    def began(self, job: Job, now_s: float) -> None:
        if job.streams:  # nothing else shows when it ends
            self._began_s[job] = now_s

    def ended(self, job: Job, now_s: float) -> None:
        if (began_s := self._began_s.pop(job, None)) is not None:
            self._tokens = self._tokens * _DECAY + job.prompt_tokens - job.cached_tokens + _OVERHEAD_TOKENS
            self._seconds = self._seconds * _DECAY + now_s - began_s
            self._trusted_until_s = now_s + _MEMORY_S

    def discard(self, job: Job) -> None:
        self._began_s.pop(job, None)

    def _forget(self) -> None:
        self._tokens, self._seconds = float(_OVERHEAD_TOKENS), _OVERHEAD_TOKENS * _PRIOR_S_PER_TOKEN
        self._trusted_until_s = math.inf
