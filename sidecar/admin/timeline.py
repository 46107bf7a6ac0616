"""What each backend's slots have been doing. The scheduler counts slots; they are numbered only here."""

import itertools
from typing import Literal

from policies.job import Job, Phase
from policies.view import SchedulerView
from sidecar.admin.ring import Ring
from sidecar.admin.rows import readable_name, shown
from sidecar.admin.views import Span

MAX_SLOTS = 32


class Timeline:
    def __init__(self, scheduler: SchedulerView) -> None:
        self.ended: Ring[Span] = Ring(3000, 300)
        self._scheduler = scheduler
        self._numbers = itertools.count(1)
        self._taken: dict[str, int] = {}  # by backend: a bit for each slot in use
        self._open: dict[Job, list[Span]] = {}
        self.loading: dict[Job, Span] = {}

    def open_spans(self) -> list[Span]:
        return [*itertools.chain.from_iterable(self._open.values()), *self.loading.values()]

    def started(self, job: Job, at_s: float) -> None:
        for span in self._open.pop(job, ()):
            self._end(span, at_s)
        spans = []
        for index, backend in enumerate(job.state.backends):
            taken = self._taken.get(backend, 0)
            if (slot := (~taken & (taken + 1)).bit_length() - 1) < MAX_SLOTS:
                self._taken[backend] = taken | 1 << slot
                spans.append(self._begin("prefill" if index else "run", job, backend, slot, at_s))
        if not spans:
            return
        self._open[job] = spans
        backend = spans[0]["backend"]
        if self._scheduler.backend(backend).is_loading_for(job) and job not in self.loading:
            self.loading[job] = self._begin("load", job, backend, spans[0]["slot"], at_s)

    def moved(self, job: Job, at_s: float) -> None:
        """Ends the spans of the slots that it has given up."""
        kept = []
        for span in self._open.pop(job, ()):
            if span["backend"] in job.state.backends:
                kept.append(span)
                continue
            self._end(span, at_s)
            if job.state.phase is Phase.PAUSED:
                kept.append(self._begin("pause", job, span["backend"], span["slot"], at_s))
        if kept:
            self._open[job] = kept

    def look_at_loads(self, at_s: float) -> None:
        for job, span in list(self.loading.items()):
            if (
                span["backend"] not in job.state.backends
                or self._scheduler.backend(span["backend"]).loading is None
            ):
                self._end(self.loading.pop(job), at_s)

    def _begin(
        self, kind: Literal["run", "prefill", "pause", "load"], job: Job, backend: str, slot: int, at_s: float
    ) -> Span:
        return {
            "number": next(self._numbers),
            "kind": kind,
            "backend": backend,
            "slot": slot,
            "key": job.key,
            "tenant": shown(job.tenant),
            "tenant_name": readable_name(job),
            "class": job.service_class,
            "model": shown(job.model),
            "began_at_s": at_s,
            "ended_at_s": None,
        }

    def _end(self, span: Span, at_s: float) -> None:
        span["ended_at_s"] = at_s
        self.ended.add(span)
        if span["kind"] in ("run", "prefill") and (
            taken := self._taken.pop(span["backend"]) & ~(1 << span["slot"])
        ):
            self._taken[span["backend"]] = taken
