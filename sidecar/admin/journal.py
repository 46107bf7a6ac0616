"""All that the dashboard remembers. Its size is bounded, and each request costs a fixed amount."""

import asyncio
import time
from collections import Counter, defaultdict, deque

from policies.bounded import Recent
from policies.job import Job, Outcome, SplitReason
from policies.view import SchedulerView
from sidecar.admin.explaining import Started, Story
from sidecar.admin.loads import Loads
from sidecar.admin.ring import Ring
from sidecar.admin.rows import finished_row
from sidecar.admin.sums import Series, Sums, Tenants
from sidecar.admin.timeline import Timeline
from sidecar.admin.views import Changes, FinishedRequest, ForecastPoint
from sidecar.protocols.unpausable import Unpausable
from sidecar.proxy.authentication import Authenticator
from sidecar.proxy.records import Records
from sidecar.record import Record

_HOUR_S = 3600


class Journal:
    def __init__(self, scheduler: SchedulerView, records: Records, authenticator: Authenticator) -> None:
        self._scheduler, self._records = scheduler, records
        self._loop = asyncio.get_running_loop()
        self._epoch_s = time.time() - self._loop.time()  # so that setting the clock bends no span
        self.started_at_s = self._sent_at_s = self.at_s()
        self.totals = Sums()
        self.backend_s: defaultdict[Unpausable | None, float] = defaultdict(float)
        self.timeline = Timeline(scheduler)
        self.loads = Loads(scheduler)
        self.tenants = Tenants(authenticator.lists)
        self.splits: Recent[str, Counter[SplitReason]] = Recent()
        self.starts: deque[Started] = deque(maxlen=5000)
        self.settled: Recent[str, tuple[FinishedRequest, Story]] = Recent(3000)  # by key
        self._series = Series()
        self._finished: Ring[FinishedRequest] = Ring(200, 100)
        self._forecasts: Ring[ForecastPoint] = Ring(500, 100)

    def at_s(self, loop_time_s: float | None = None) -> float:
        """Unix time, to the millisecond; now, by default."""
        return round((self._epoch_s + (loop_time_s or self._loop.time())) * 1000) / 1000

    @property
    def running_count(self) -> int:
        return self._scheduler.running_count

    def after_event(self, moved: Job | None, started: list[Job]) -> None:
        at_s = self.at_s()
        if moved:
            self.timeline.moved(moved, at_s)
        for job in started:
            self.timeline.started(job, at_s)
            self.loads.started(job, at_s)
            if not job.state.served_s:
                self.starts.append(Started.of(job))
        if self.timeline.loading:
            self.timeline.look_at_loads(at_s)
        self._series.note_levels(self._scheduler.waiting_count, self._scheduler.running_count, at_s)

    def take_changes(self) -> Changes:
        """Since the last call."""
        self._records.flush()
        since_s, self._sent_at_s = self._sent_at_s, self.at_s()
        self._series.note_levels(self._scheduler.waiting_count, self.running_count, self._sent_at_s)
        return {
            "buckets": self._series.since(since_s),
            "spans": self.timeline.ended.take_new(),
            "finished": self._finished.take_new(),
            "forecasts": self._forecasts.take_new(),
        }

    def last_hour(self) -> Changes:
        since_s = self.at_s() - _HOUR_S
        return {
            "buckets": self._series.since(since_s),
            "spans": [each for each in self.timeline.ended.items if (each["ended_at_s"] or 0) >= since_s],
            "finished": [each for each in self._finished.items if each["ended_at_s"] >= since_s],
            "forecasts": [each for each in self._forecasts.items if each["at_s"] >= since_s],
        }

    def observe(self, record: Record) -> None:
        job, at_s = record.job, self.at_s(record.ended_s)
        self.totals.add(record)
        self.backend_s[record.unpausable] += record.backend_s
        self._series.add(record, at_s)
        self.loads.ended(record, at_s)
        if job.tenant:  # else it never said who it was
            self.tenants.add(job, record, at_s)
        self._finished.add(row := finished_row(job, record, at_s))
        self.settled[job.key] = row, Story.of(job, record.ended_s, record)
        if record.backend and record.split:
            self.splits.setdefault(record.backend, Counter())[record.split] += 1
        predicted = record.predicted_tokens
        if record.outcome is Outcome.COMPLETED and record.answers == 1 and predicted is not None:
            self._forecasts.add(
                {"at_s": at_s, "predicted_tokens": predicted, "output_tokens": record.output_tokens}
            )
