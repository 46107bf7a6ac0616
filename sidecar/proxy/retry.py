"""Whether a request whose attempt has failed may move to another backend."""

import math
from collections.abc import Callable
from enum import StrEnum, auto

from policies.endpoints.pool import Pool
from policies.job import Job
from sidecar.config.backends import RetrySettings
from sidecar.fleet.backend import Backend

_RECENT_S = 10.0
_MIN_RETRIES = 10


class Fault(StrEnum):
    UNREACHABLE = auto()  # the request was never sent
    REJECTED = auto()  # the backend answered with an error that another might not
    BROKEN = auto()
    TIMEOUT = auto()


class RetryBudget:
    """Keeps retries from multiplying the load on a fleet that is already failing."""

    def __init__(self) -> None:
        self._requests = self._retries = self._counted_s = 0.0  # both fade over `_RECENT_S`
        self._in_flight: dict[str, tuple[int, float]] = {}  # the most on a backend as it failed, and when

    def note_request(self, now_s: float) -> None:
        self._fade(now_s)
        self._requests += 1

    def spend(self, share: float, backend: str, in_flight: int, now_s: float) -> bool:
        """On top of the share, there is always room for all that a failing backend had in flight."""
        self._fade(now_s)
        self._in_flight = {
            name: seen for name, seen in self._in_flight.items() if now_s < seen[1] + _RECENT_S
        }
        if in_flight >= self._in_flight.get(backend, (0, 0.0))[0]:
            self._in_flight[backend] = in_flight, now_s
        floor = _MIN_RETRIES + sum(count for count, _ in self._in_flight.values())
        if not share or self._retries + 1 > floor + share * self._requests:
            return False
        self._retries += 1
        return True

    def _fade(self, now_s: float) -> None:
        kept = math.exp(min(self._counted_s - now_s, 0.0) / _RECENT_S)
        self._requests, self._retries, self._counted_s = self._requests * kept, self._retries * kept, now_s


class RetryState:
    """One request's changes of backend."""

    def __init__(self, job: Job, budget: RetryBudget, backends: dict[str, Backend], pool: Pool) -> None:
        self.retries: list[Fault] = []  # before the answer began
        self.failovers = 0  # after
        self._job, self._budget, self._backends, self._pool = job, budget, backends, pool
        self._endpoints = pool.endpoints

    def options(
        self, current: Backend, settings: RetrySettings, suits: Callable[[Backend], bool]
    ) -> set[str]:
        """Where it could go next. Empty unless one of them is fit to take it now."""
        job = self._job
        if len(self._backends) == 1 or len(self.retries) + self.failovers >= settings.max_retries:
            return set()
        others = (
            self._backends[endpoint.name]
            for endpoint in self._pool.having(job)
            if endpoint.name != current.name
        )
        names = {
            each.name for each in others if (job.only_on is None or each.name in job.only_on) and suits(each)
        }
        return names if any(self._backends[name].can_answer for name in names) else set()

    def afford(self, current: Backend, settings: RetrySettings, now_s: float) -> bool:
        return self._budget.spend(
            settings.budget, current.name, self._endpoints[current.name].running_count, now_s
        )
