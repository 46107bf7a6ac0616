"""Whether a request's forecast footprint fits in an engine's KV cache.

Each scrape replaces our own sum with the engine's figure. That takes in shared prefixes, which it stores
once, the errors in our token counts, and any traffic that went around us.
"""

from policies.endpoints.capacity import Load
from policies.job import Job

_GROWTH_SHARE = 0.5  # of the forecast output: answers do not all peak at once
_MAX_FILL, _MIN_FILL = 1.0, 0.6
_BACK_OFF, _RECOVERY = 0.95, 0.005  # for each scrape with, and without, a preemption


def footprint_tokens(job: Job) -> float:
    return job.prompt_tokens + _GROWTH_SHARE * job.expected_tokens


def growth_tokens(job: Job, produced_tokens: float) -> float:
    return _GROWTH_SHARE * max(job.expected_tokens - produced_tokens, 0.0)


class Memory:
    def __init__(self) -> None:
        self.fill = _MAX_FILL  # the share that we dare to use
        self._footprints: dict[Job, float] = {}
        self._sum_tokens = 0.0
        self._correction_tokens = 0.0
        self._load: Load | None = None

    def used(self, kv_tokens: int | None, more_tokens: float = 0.0) -> float:
        """The share that is spoken for."""
        if kv_tokens:
            return (self._sum_tokens + self._correction_tokens + more_tokens) / kv_tokens
        return (self._load.kv_used or 0.0) if self._load else 0.0

    def started(self, job: Job) -> None:
        self._footprints[job] = tokens = footprint_tokens(job)
        self._sum_tokens += tokens

    def ended(self, job: Job) -> None:
        self._sum_tokens -= self._footprints.pop(job)
        self._correction_tokens = max(self._correction_tokens, -self._sum_tokens) if self._footprints else 0.0

    def read(self, load: Load | None, kv_tokens: int | None, unallocated_tokens: float) -> None:
        """`unallocated_tokens`: what our requests are yet to take, beyond the engine's figure."""
        before, self._load = self._load, load
        if load is None:
            self._correction_tokens = 0.0
            return
        if before and load.preemptions > before.preemptions:
            self.fill = max(self.fill * _BACK_OFF, _MIN_FILL)
        else:
            self.fill = min(self.fill + _RECOVERY, _MAX_FILL)
        if kv_tokens and load.kv_used is not None:
            self._correction_tokens = load.kv_used * kv_tokens + unallocated_tokens - self._sum_tokens
