"""Settled requests, added up: by time for the charts, and by tenant for the table."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from policies.bounded import Recent
from policies.job import Job, Outcome
from policies.view import SchedulerView
from sidecar.admin.rows import REFUSALS, shown
from sidecar.admin.views import Bucket, TenantView
from sidecar.record import Record, milliseconds

BUCKET_S, _BUCKETS = 10, 360
_SLICE_S, _SLICES = 60, 5
_MAX_TENANTS_COUNTED, _MAX_TENANT_ROWS = 64, 20


@dataclass(slots=True)
class Sums:
    completed: int = 0
    refused: int = 0
    cancelled: int = 0
    failed: int = 0
    met_targets: int = 0
    output_tokens: int = 0
    backend_s: float = 0.0
    wait_s: float = 0.0
    total_s: float = 0.0
    max_wait_s: float = 0.0

    def add(self, record: Record) -> None:
        self.output_tokens += record.output_tokens
        self.backend_s += record.backend_s
        if record.outcome is Outcome.COMPLETED:
            self.completed += 1
            self.met_targets += record.met_targets
            self.wait_s += record.queue_s
            self.total_s += record.total_s
            self.max_wait_s = max(self.max_wait_s, record.queue_s)
        elif record.outcome in REFUSALS:
            self.refused += 1
        elif record.outcome is Outcome.CANCELLED:
            self.cancelled += 1
        else:
            self.failed += 1

    def absorb(self, other: "Sums") -> None:
        """Only what a tenant's row shows."""
        self.completed += other.completed
        self.refused += other.refused
        self.met_targets += other.met_targets
        self.backend_s += other.backend_s
        self.wait_s += other.wait_s
        self.max_wait_s = max(self.max_wait_s, other.max_wait_s)

    def each_ms(self, seconds: float) -> int | None:
        return milliseconds(seconds / self.completed) if self.completed else None

    @property
    def max_wait_ms(self) -> int | None:
        return milliseconds(self.max_wait_s) if self.completed else None


@dataclass(slots=True)
class _Bucket:
    number: int
    sums: Sums
    max_waiting: int
    max_running: int


class Series:
    def __init__(self) -> None:
        self._buckets: deque[_Bucket] = deque(maxlen=_BUCKETS)
        self._waiting = self._running = 0

    def add(self, record: Record, at_s: float) -> None:
        self._current(at_s).sums.add(record)

    def note_levels(self, waiting: int, running: int, at_s: float) -> None:
        if waiting or running or self._waiting or self._running:
            bucket = self._current(at_s)
            self._waiting, self._running = waiting, running
            bucket.max_waiting = max(bucket.max_waiting, waiting)
            bucket.max_running = max(bucket.max_running, running)

    def since(self, at_s: float) -> list[Bucket]:
        return [_view(each) for each in self._buckets if each.number >= at_s // BUCKET_S]

    def _current(self, at_s: float) -> _Bucket:
        buckets, number = self._buckets, int(at_s // BUCKET_S)
        if not buckets or buckets[-1].number < number:
            # Nothing has happened since the last one, so whoever was there then has been all along.
            first = buckets[-1].number + 1 if buckets and (self._waiting or self._running) else number
            for each in range(max(first, number - _BUCKETS), number + 1):
                buckets.append(_Bucket(each, Sums(), self._waiting, self._running))
        return buckets[-1]


def _view(bucket: _Bucket) -> Bucket:
    sums = bucket.sums
    return {
        "at_s": bucket.number * BUCKET_S,
        "completed": sums.completed,
        "refused": sums.refused,
        "failed": sums.failed,
        "met_targets": sums.met_targets,
        "output_tokens": sums.output_tokens,
        "mean_wait_ms": sums.each_ms(sums.wait_s),
        "max_wait_ms": sums.max_wait_ms,
        "mean_total_ms": sums.each_ms(sums.total_s),
        "max_waiting": bucket.max_waiting,
        "max_running": bucket.max_running,
    }


class Tenants:
    """The last few minutes. Clients can invent names, so each minute counts only so many apart."""

    window_s = _SLICE_S * _SLICES  # at most: the oldest minute goes all at once

    def __init__(self, is_configured: Callable[[str], bool]) -> None:
        self._is_configured = is_configured
        self._slices: deque[tuple[int, dict[str | None, Sums], dict[str, float]]] = deque(maxlen=_SLICES)
        self._names: Recent[str, str] = Recent()

    def name_of(self, tenant: str) -> str:
        """For people to read: the latest that one of its requests gave, or else the tenant."""
        return shown(self._names.get(tenant, tenant))

    def add(self, job: Job, record: Record, at_s: float) -> None:
        self._note_name(job)
        if not self._slices or self._slices[-1][0] < at_s // _SLICE_S:
            self._slices.append((int(at_s // _SLICE_S), {}, {}))
        _, sums, weights = self._slices[-1]
        name = job.tenant
        if has_row := (name in sums or len(sums) < _MAX_TENANTS_COUNTED or self._is_configured(name)):
            weights[name] = job.quota.weight
        key = name if has_row else None
        (sums.get(key) or sums.setdefault(key, Sums())).add(record)

    def rows(self, scheduler: SchedulerView, present: Sequence[Job], at_s: float) -> list[TenantView]:
        """`present` gives a row to tenants that have yet to finish anything."""
        for job in present:
            self._note_name(job)
        slices = [each for each in self._slices if each[0] > at_s // _SLICE_S - _SLICES]
        weights = {name: weight for _, _, each in slices for name, weight in each.items()}
        weights |= {job.tenant: job.quota.weight for job in present}
        used_s: dict[str | None, float] = dict.fromkeys(weights, 0.0)
        for _, sums, _ in slices:
            for name, each in sums.items():
                used_s[name] = used_s.get(name, 0.0) + each.backend_s
        names = sorted(weights, key=lambda name: -used_s[name])[:_MAX_TENANT_ROWS]
        totals: dict[str | None, Sums] = {name: Sums() for name in (*names, None)}
        for _, sums, _ in slices:
            for name, each in sums.items():
                totals.get(name, totals[None]).absorb(each)
        waiting: dict[str | None, int] = {name: scheduler.waiting_count_of(name) for name in names}
        waiting[None] = scheduler.waiting_count - sum(waiting.values())
        running = Counter(job.tenant if job.tenant in totals else None for job in scheduler.running())
        if not (waiting[None] or running[None] or totals[None] != Sums()):
            del totals[None]
        all_s, all_weight = sum(used_s.values()), sum(weights[name] for name in names)
        return [
            {
                "name": "(other)" if name is None else shown(name),
                "tenant_name": "(other)" if name is None else self.name_of(name),
                "is_other": name is None,
                "weight": None if name is None else weights[name],
                "weight_share": None if name is None else weights[name] / all_weight,
                "backend_s": each.backend_s,
                "share": each.backend_s / all_s if all_s else 0.0,
                "waiting": waiting[name],
                "running": running[name],
                "completed": each.completed,
                "met_targets": each.met_targets,
                "refused": each.refused,
                "mean_wait_ms": each.each_ms(each.wait_s),
                "max_wait_ms": each.max_wait_ms,
            }
            for name, each in totals.items()
        ]

    def _note_name(self, job: Job) -> None:
        if job.tenant_name:
            self._names[job.tenant] = job.tenant_name
