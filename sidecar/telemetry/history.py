"""The last few samples of each backend's signals, and what their summary says of its condition."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from gpu_probe.readings import Reading
from gpu_probe.windows import Floats, WindowSummary
from policies.endpoints.capacity import Condition, Load

WINDOW_SAMPLES = 10
_MIN_SLOPE_SAMPLES = 3


class Sample(NamedTuple):
    """One backend at one moment. NaN is unknown."""

    speed_share: float  # the slowest GPU's: the others wait for it
    utilisation_ratio: float
    memory_used_bytes: float
    power_w: float
    temperature_c: float
    running: float
    waiting: float
    kv_used: float

    @classmethod
    def of(cls, gpus: Sequence[Reading], load: Load | None) -> "Sample":
        return cls(
            _over(min, (each.speed_share for each in gpus)),
            _over(fmean, (each.utilisation_ratio for each in gpus)),
            _over(sum, (each.memory_used_bytes for each in gpus)),
            _over(sum, (each.power_w for each in gpus)),
            _over(max, (each.temperature_c for each in gpus)),
            load.running if load else math.nan,
            load.waiting if load else math.nan,
            load.kv_used if load and load.kv_used is not None else math.nan,
        )


class History:
    def __init__(self) -> None:
        self._rows: dict[Hashable, int] = {}
        self._ring = _unknown(0)
        self._next = 0

    def add(self, samples: dict[Hashable, Sample]) -> Floats:
        """Returns a copy, backends x signals x samples, oldest first. Forgets any backend left out."""
        if list(samples) != list(self._rows):
            ring = _unknown(len(samples))
            for row, key in enumerate(samples):
                if key in self._rows:
                    ring[row] = self._ring[self._rows[key]]
            self._ring, self._rows = ring, {key: row for row, key in enumerate(samples)}
        newest = np.array(list(samples.values()), np.float32).reshape(self._ring.shape[:2])
        self._ring[np.isnan(newest)] = np.nan  # a signal that has stopped says nothing of now
        self._ring[:, :, self._next] = newest
        self._next = (self._next + 1) % WINDOW_SAMPLES
        return np.roll(self._ring, -self._next, axis=2)


def means(summary: WindowSummary, row: int) -> dict[str, float]:
    named = zip(Sample._fields, summary.mean[row].tolist(), strict=True)
    return {name: mean for name, mean in named if not math.isnan(mean)}


def condition(summary: WindowSummary, row: int, interval_s: float, *, failing: bool) -> Condition:
    """Utilisation and memory play no part: one request fills the first, and an idle engine the second."""
    mean, kv = means(summary, row), Sample._fields.index("kv_used")
    kv_samples = summary.sample_count[row, kv]
    return Condition(
        speed_share=mean.get("speed_share", 1.0),
        failing=failing,
        waiting=mean.get("waiting", 0.0),
        kv_used=float(summary.p90[row, kv]) if kv_samples else 0.0,
        kv_slope_per_s=float(summary.slope[row, kv]) / interval_s
        if kv_samples >= _MIN_SLOPE_SAMPLES
        else 0.0,
    )


def _over(combine: Callable[[list[float]], float], values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return combine(known) if known else math.nan


def _unknown(backends: int) -> Floats:
    return np.full((backends, len(Sample._fields), WINDOW_SAMPLES), np.nan, np.float32)
