"""Whether the proxy's memory and descriptors stay flat."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

WARM_UP_REQUESTS = 60_000  # the histories behind the dashboard, routing and learning fill meanwhile
MAX_GROWTH_MB, MAX_GROWTH_DESCRIPTORS = 16, 32
_MIN_SAMPLES = 9


class Sample(NamedTuple):
    requests: int
    rss_mb: float
    descriptors: int


class Growth(NamedTuple):
    rss_mb: float
    descriptors: float

    @property
    def is_flat(self) -> bool:
        return self.rss_mb <= MAX_GROWTH_MB and self.descriptors <= MAX_GROWTH_DESCRIPTORS


def growth(samples: Sequence[Sample]) -> Growth | None:
    """From the median of the first third after warm-up to that of the last. None if the run is too short."""
    warm = [sample for sample in samples if sample.requests >= WARM_UP_REQUESTS]
    if len(warm) < _MIN_SAMPLES:
        return None
    early, late = middle(warm[: len(warm) // 3]), middle(warm[-(len(warm) // 3) :])
    return Growth(late.rss_mb - early.rss_mb, late.descriptors - early.descriptors)


def middle(samples: Sequence[Sample]) -> Sample:
    return Sample(*map(statistics.median_low, zip(*samples, strict=True)))
