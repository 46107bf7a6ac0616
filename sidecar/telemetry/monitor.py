"""Once a second, samples every backend and tells the scheduler its condition."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Self

from gpu_probe.kernels import Kernels
from policies.endpoints.capacity import Condition
from sidecar.fleet.backend import Backend
from sidecar.telemetry.history import History, Sample, condition, means
from sidecar.telemetry.sampler import Sampler
from sidecar.telemetry.snapshot import Snapshot, encode
from sidecar.telemetry.timings import TelemetryTimings
from sidecar.telemetry.track import Track

log = logging.getLogger("headway")


class Monitor:
    """Runs while it is entered, as an async context manager."""

    def __init__(
        self,
        backends: Mapping[str, Backend],
        report: Callable[[Mapping[str, Condition]], None],
        kernels: Kernels,
        timings: TelemetryTimings,
        *,
        use_nvml: bool,
    ) -> None:
        self.tracks: dict[str, Track] = {}
        self._backends = backends
        self._report = report
        self._kernels = kernels
        self._timings = timings
        self._use_nvml = use_nvml
        self._history = History()
        self._was_informed = False

    async def __aenter__(self) -> Self:
        self._sampler = Sampler(self._timings) if self._use_nvml else None
        self._follow_fleet()
        self._task = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._sampler:
            self._sampler.close()
        self._task.cancel()
        for track in self.tracks.values():
            track.close()
        await asyncio.wait([self._task])

    def local(self) -> Snapshot:
        """Every GPU of this machine."""
        return self._sampler.latest(time.monotonic()) if self._sampler else Snapshot()

    def published(self) -> dict[str, object]:
        """Only the GPUs that our backends run on: the machine's others may serve somebody else."""
        local, tracks = self.local(), self.tracks.values()
        ours = tuple(gpu for gpu in local.readings if any(track.runs_on(gpu.index) for track in tracks))
        return encode(Snapshot(ours, local.taken_s, local.problem), time.monotonic())

    async def _run(self) -> None:
        was_broken = False
        while True:
            await asyncio.sleep(self._timings.interval_s)
            try:
                await self._tick()
                was_broken = False
            except Exception:
                if not was_broken:
                    log.exception("telemetry failed, so requests are placed without it")
                was_broken = True
                self._forget()

    async def _tick(self) -> None:
        self._follow_fleet()
        tracks, local, now_s = list(self.tracks.values()), self.local(), time.monotonic()
        for track in tracks:
            track.update(local, now_s)
        has_choice = len(tracks) > 1
        if not any(
            each.snapshot.readings or each.failing or (has_choice and each.backend.load) for each in tracks
        ):
            if self._was_informed:
                self._forget()
            return
        window = self._history.add(
            {each: Sample.of(each.snapshot.readings, each.backend.load) for each in tracks}
        )
        if len(tracks) <= self._timings.max_backends_on_loop and not self._kernels.gpu_name:
            summary = self._kernels.summarise(window)
        else:
            async with asyncio.timeout(self._timings.stale_after_s):  # a GPU can hang
                summary = await asyncio.to_thread(self._kernels.summarise, window)
        for row, track in enumerate(tracks):
            track.means = means(summary, row)
            track.condition = condition(summary, row, self._timings.interval_s, failing=track.failing)
        self._was_informed = True
        self._tell_scheduler()

    def _follow_fleet(self) -> None:
        for name, track in list(self.tracks.items()):
            if not track.follows(self._backends.get(name)):
                self.tracks.pop(name).close()
        for name, backend in self._backends.items():
            if name not in self.tracks:
                self.tracks[name] = Track(backend, self._timings)

    def _forget(self) -> None:
        self._history, self._was_informed = History(), False
        for track in self.tracks.values():
            track.condition, track.means = Condition(), {}
        self._tell_scheduler()

    def _tell_scheduler(self) -> None:
        self._follow_fleet()  # it may have changed while a thread worked
        self._report({name: track.condition for name, track in self.tracks.items()})
