"""Summarises windows of telemetry with NumPy: the twin of `cuda/windows.cu`."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]

HALF_LIFE_SAMPLES = 5.0
_CHUNK_SAMPLES = 1 << 16  # the temporaries of so many stay in the CPU's cache


class WindowSummary(NamedTuple):
    """Each is backends x signals. All but the count are NaN where there is no data."""

    sample_count: Floats
    latest: Floats
    mean: Floats
    ema: Floats  # a sample's weight halves with each half-life of its age; gaps age it too
    slope: Floats  # least squares, per sample; NaN with fewer than two
    p50: Floats  # interpolated, as numpy.quantile does by default
    p90: Floats


def summarise(samples: Floats, half_life_samples: float = HALF_LIFE_SAMPLES) -> WindowSummary:
    """`samples` is backends x signals x samples, oldest first. NaN and infinities count as missing."""
    check_arguments(samples, half_life_samples)
    backends, signals, length = samples.shape
    figures = np.full((len(WindowSummary._fields), backends * signals), np.nan, np.float32)
    figures[0] = 0
    if samples.size:
        series, step = samples.reshape(-1, length), max(1, _CHUNK_SAMPLES // length)
        by_age = np.exp2(-np.arange(length) / half_life_samples)
        weights_by_gap = sliding_window_view(np.concatenate([by_age[::-1], np.zeros(length - 1)]), length)
        with np.errstate(all="ignore"):  # 0 / 0 is the NaN that stands for no data
            for first in range(0, len(series), step):
                figures[:, first : first + step] = _figures(series[first : first + step], weights_by_gap)
    return WindowSummary(*figures.reshape(len(figures), backends, signals))


def check_arguments(samples: Floats, half_life_samples: float) -> None:
    if samples.ndim != 3 or samples.dtype != np.float32:
        raise ValueError(
            f"samples must be float32, backends x signals x samples, not {samples.dtype} {samples.shape}"
        )
    if not half_life_samples > 0:
        raise ValueError(f"the half-life must be above zero, not {half_life_samples}")


def _figures(series: Floats, weights_by_gap: NDArray[np.float64]) -> list[NDArray[np.generic]]:
    rows, length = np.arange(len(series)), series.shape[1]
    present = np.isfinite(series)
    count = present.sum(axis=1)
    gap = present[:, ::-1].argmax(axis=1)  # the samples missing since the latest
    cleaned = np.where(present, series, np.float32(np.nan))
    latest = cleaned[rows, length - 1 - gap]

    # Measured from the latest sample, so that a large level does not swamp a small trend.
    rises = np.where(present, np.subtract(series, latest[:, None], dtype=np.float64), 0)
    ones, times, weights = present.astype(np.float64), np.arange(float(length)), weights_by_gap[gap]
    rise, time = rises.sum(axis=1), np.einsum("ij,j->i", ones, times)
    ema = latest + np.einsum("ij,ij->i", rises, weights) / np.einsum("ij,ij->i", ones, weights)
    covariance = count * np.einsum("ij,j->i", rises, times) - time * rise
    variance = count * np.einsum("ij,j->i", ones, times * times) - time * time

    cleaned.sort(axis=1)  # NaN goes last
    position = np.maximum(count - 1, 0) * np.array([[0.5], [0.9]])
    below, above = (cleaned[rows, end(position).astype(int)].astype(float) for end in (np.floor, np.ceil))
    p50, p90 = below + (above - below) * (position % 1)
    return [count, latest, latest + rise / count, ema, covariance / variance, p50, p90]
