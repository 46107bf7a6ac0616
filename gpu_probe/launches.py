"""The two jobs on a GPU, with their twins' interfaces. A batch too large for the buffers goes in chunks."""

import numpy as np

from gpu_probe import windows
from gpu_probe.device import Device
from gpu_probe.features import CLASS_COUNT, Bytes, Scan, join
from gpu_probe.sources import MOST_SAMPLES
from gpu_probe.windows import HALF_LIFE_SAMPLES, Floats, WindowSummary
from predictor.window import MOST_NGRAMS

_WORD_BYTES = 4
_HEAD_WORDS = 2 + CLASS_COUNT
_MOST_BYTES_PER_PROMPT = _WORD_BYTES * (_HEAD_WORDS + MOST_NGRAMS)
_FIGURES = len(WindowSummary._fields)


def scan(device: Device, packed: Bytes) -> Scan:
    step = device.cap_bytes // _MOST_BYTES_PER_PROMPT
    return join([_scan(device, packed[at : at + step]) for at in range(0, len(packed), step)])


def summarise(device: Device, samples: Floats, half_life_samples: float = HALF_LIFE_SAMPLES) -> WindowSummary:
    backends, signals, length = samples.shape
    if not samples.size or length > MOST_SAMPLES:
        return windows.summarise(samples, half_life_samples)
    series, step = samples.reshape(-1, length), device.cap_bytes // (_WORD_BYTES * max(length, _FIGURES))
    figures = np.empty((_FIGURES, len(series)), np.float32)
    for at in range(0, len(series), step):
        figures[:, at : at + step] = _summarise(device, series[at : at + step], half_life_samples).T
    return WindowSummary(*figures.reshape(_FIGURES, backends, signals))


def _scan(device: Device, packed: Bytes) -> Scan:
    prompts, head_bytes = len(packed), len(packed) * _HEAD_WORDS * _WORD_BYTES
    staged, results = device.buffers(packed.size + _WORD_BYTES, prompts * _MOST_BYTES_PER_PROMPT)
    staged[: packed.size] = packed.ravel()
    staged[packed.size :] = 0  # the kernel's count of buckets written
    up, down = device.input_address, device.output_address
    addresses = (up, up + packed.size, down, down + head_bytes)
    device.launch("features", prompts, len(staged), [np.uint64(address) for address in addresses])
    heads = results[:head_bytes].view(np.int32).reshape(prompts, _HEAD_WORDS).copy()
    buckets = results[head_bytes:].view(np.int32)[: heads[:, 1].sum()].copy()
    return Scan(buckets, heads[:, 0].astype(np.int64), heads[:, 1], heads[:, 2:])


def _summarise(device: Device, series: Floats, half_life_samples: float) -> Floats:
    """Series x figures, in the device's buffer."""
    count, length = series.shape
    staged, results = device.buffers(series.nbytes, count * _FIGURES * _WORD_BYTES)
    staged.view(np.float32).reshape(series.shape)[:] = series
    up, down = np.uint64(device.input_address), np.uint64(device.output_address)
    device.launch("windows", count, len(staged), [up, np.int32(length), np.float64(half_life_samples), down])
    return results.view(np.float32).reshape(count, _FIGURES)
