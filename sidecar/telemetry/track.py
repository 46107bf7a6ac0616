"""One backend's GPUs: where their readings come from, and whether any is failing."""

import logging
import math

from policies.endpoints.capacity import Condition
from sidecar.fleet.backend import Backend
from sidecar.http.origin import is_loopback
from sidecar.telemetry.remote import RemoteFeed
from sidecar.telemetry.snapshot import Snapshot
from sidecar.telemetry.timings import TelemetryTimings

log = logging.getLogger("headway")


class Track:
    def __init__(self, backend: Backend, timings: TelemetryTimings) -> None:
        self.backend = backend
        self.snapshot = Snapshot()
        self.failing = False
        self.condition = Condition()
        self.means: dict[str, float] = {}  # of the signals that are known
        self._made_for = backend.settings.gpus, backend.authorization
        self._on_loopback = is_loopback(backend.address or backend.origin.host)
        self._feed = RemoteFeed(backend, timings)
        self._quiet_s = timings.quiet_s
        self._was_sidecar = False
        self._errors: dict[int, int] = {}  # uncorrected, by GPU
        self._faulted_s = -math.inf

    def follows(self, backend: Backend | None) -> bool:
        return backend is self.backend and self._made_for == (backend.settings.gpus, backend.authorization)

    def runs_on(self, index: int) -> bool:
        """On this GPU of this machine."""
        assigned = self.backend.settings.gpus
        return self._is_local and (assigned is None or index in assigned)

    def update(self, local: Snapshot, now_s: float) -> None:
        if self.backend.settings.gpus is None:
            self._feed.poll(now_s)
        if self._was_sidecar != self._feed.is_sidecar:  # what we knew was of other GPUs
            self._was_sidecar, self._errors, self._faulted_s = self._feed.is_sidecar, {}, -math.inf
        self.snapshot = self._share_of(local) if self._is_local else self._feed.latest(now_s)
        fault = self._new_fault()
        if fault:
            self._faulted_s = now_s
        was_failing, self.failing = self.failing, now_s < self._faulted_s + self._quiet_s
        if self.failing != was_failing:
            name, extra = self.backend.name, {"fields": self.backend.log_fields()}
            if fault:
                log.warning(f"{name}: {fault}, so other backends are preferred", extra=extra)
            else:
                log.info(f"{name}: its GPUs have shown no fault for {self._quiet_s:g} s", extra=extra)

    def close(self) -> None:
        self._feed.close()

    @property
    def _is_local(self) -> bool:
        return self.backend.settings.gpus is not None or (self._on_loopback and not self._feed.is_sidecar)

    def _share_of(self, local: Snapshot) -> Snapshot:
        if (assigned := self.backend.settings.gpus) is None:
            return local
        readings = tuple(each for each in local.readings if each.index in assigned)
        missing = sorted(set(assigned) - {each.index for each in readings})
        problem = (local.problem or f"there is no reading of GPU {missing[0]}") if missing else None
        return Snapshot(readings, local.taken_s, problem)

    def _new_fault(self) -> str | None:
        """Errors from before the first reading may be months old, so only a rise counts."""
        fault = None
        for each in self.snapshot.readings:
            if each.lost:
                fault = f"GPU {each.index} is lost"
            if (errors := each.uncorrected_errors) is not None:
                if errors > self._errors.get(each.index, errors):
                    fault = f"GPU {each.index} has new uncorrected memory errors"
                self._errors[each.index] = errors
        return fault
