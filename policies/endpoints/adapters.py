"""The LoRA adapters in one engine's batch, and whose turn it is when they cannot all be."""

import math
from collections import Counter

from policies.bounded import Recent
from policies.config import SchedulerConfig
from policies.job import Job, Phase


class Adapters:
    def __init__(self) -> None:
        self.limit: int | None = None
        self._running: Counter[str] = Counter()
        self._changed_s = -math.inf
        self._kept_out: Recent[str | None, Job] = Recent()  # for each adapter, the first job to ask
        self._entered_s: Recent[str | None, float] = Recent()  # when each last joined the batch
        self._next: Job | None = None  # has waited too long, and gets the next free place
        self._leaving: str | None = None  # takes no more work, so that there will be one

    def __contains__(self, adapter: str) -> bool:
        return adapter in self._running

    def admits(self, job: Job) -> bool:
        if job.adapter is None or self.limit is None:
            return True
        if self._next and self._next.state.phase is not Phase.WAITING:
            self._next = self._leaving = None
        if job.adapter in self._running:
            return job.adapter != self._leaving
        kept = self._next is not None and self._next.adapter != job.adapter
        return len(self._running) + kept < self.limit

    def ask_for_turn(self, job: Job, config: SchedulerConfig, now_s: float) -> float:
        """For a job that it does not admit. Returns when to ask again."""
        turn_s = min(config.classes[job.service_class].ttft_s / 2, config.max_warm_wait_s)
        oldest = self._kept_out.get(job.adapter)
        if oldest is None or oldest.state.phase is not Phase.WAITING:
            self._kept_out[job.adapter] = oldest = job
        if (due_s := max(oldest.arrival_s, self._changed_s) + turn_s) > now_s:
            return due_s
        if self._next is None and self._running:
            self._next, self._leaving = job, min(self._running, key=self._running.__getitem__)
        elif self._next and self._last_turn_s(job) < self._last_turn_s(self._next):
            self._next = job  # or two busy adapters would keep a third out for ever
        return math.inf

    def started(self, job: Job, now_s: float) -> None:
        if job.adapter is None:
            return
        if job.adapter not in self._running:
            self._changed_s = self._entered_s[job.adapter] = now_s
        if self._next and self._next.adapter == job.adapter:
            self._next = self._leaving = None
        self._running[job.adapter] += 1

    def ended(self, job: Job) -> None:
        if job.adapter is not None:
            self._running[job.adapter] -= 1
            if not self._running[job.adapter]:
                del self._running[job.adapter]

    def _last_turn_s(self, job: Job) -> float:
        return self._entered_s.get(job.adapter, -math.inf)
