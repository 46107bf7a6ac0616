"""Samples this machine's GPUs on a thread that nothing waits for, since an NVML call may never return."""

import threading
import time

from gpu_probe.nvml import Probe
from sidecar.telemetry.snapshot import MAX_GPUS, Snapshot
from sidecar.telemetry.timings import TelemetryTimings


class Sampler:
    def __init__(self, timings: TelemetryTimings) -> None:
        self.sampled = threading.Event()
        self.installed = True  # until NVML proves to be missing, which ends the thread
        self._timings = timings
        self._latest = Snapshot(taken_s=time.monotonic())
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="nvml", daemon=True).start()

    def latest(self, now_s: float) -> Snapshot:
        snapshot = self._latest
        if self.installed and now_s - snapshot.taken_s > self._timings.stale_after_s:
            return Snapshot(problem="NVML is not answering")
        return snapshot

    def close(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        probe = Probe()
        while self.installed and not self._stop.is_set():
            began_s = time.monotonic()  # so that what a slow call returns is not taken for fresh
            readings = tuple(each for each in probe.read() if each.index < MAX_GPUS)
            self._latest = Snapshot(readings, began_s, probe.problem if probe.installed else None)
            self.installed = probe.installed
            self.sampled.set()
            if self.installed:
                self._stop.wait(self._timings.interval_s)
        probe.close()
