"""Seeded input for the kernels, awkward or typical, and what it takes to equal a twin."""

import numpy as np

from gpu_probe.features import Bytes, pack
from gpu_probe.windows import Floats, WindowSummary
from predictor.window import WINDOW_BYTES, build_window

_TEXT = (
    "Write a short summary of the following report, in 200 words. Why does this function return None? "
    "def parse(text): {x: [1, 2]} 3.14 = résumé объясни почему 请解释这个问题 internationalisation \n"
)
_WORDS = _TEXT.split(" ")


def typical_windows(prompts: int, seed: int = 0) -> Bytes:
    """Asks of 5 to 120 words. Every other one has a system prompt, and every fourth an earlier exchange."""
    random = np.random.default_rng(seed)

    def text(wanted: bool) -> str:
        words = random.integers(len(_WORDS), size=random.integers(5, 121) if wanted else 0)
        return " ".join([_WORDS[index] for index in words.tolist()])

    return pack([build_window(*(text(at % every == 0) for every in (1, 2, 4, 4))) for at in range(prompts)])


def awkward_windows(seed: int = 0) -> Bytes:
    """Empty and huge prompts, no token at all, a token in every byte, and bytes that are not UTF-8."""
    random = np.random.default_rng(seed)
    built = [build_window(*[text] * 4) for text in ("", "a" * 100_000, "7 \ud800é" * 100_000)]
    uniform = [bytes([byte]) * WINDOW_BYTES for byte in b"\0 a7?\x80\xc3\xff"]
    alphabets = (range(256), b"ab1 \0\x80\xc3\xe4.", b"!#$%&()*+,-./:;<=>?@[]^_{|}~")
    noise = [random.choice(np.array(each, np.uint8), (8, WINDOW_BYTES)) for each in map(list, alphabets)]
    return np.concatenate([pack(built + uniform), *noise, typical_windows(8, seed)])


def typical_samples(backends: int, signals: int, length: int, seed: int = 0) -> Floats:
    """Noise about a level, with one sample in twenty missing."""
    random = np.random.default_rng(seed)
    samples = random.standard_normal((backends, signals, length), np.float32)
    samples += random.uniform(0, 100, (backends, signals, 1)).astype(np.float32)
    samples[random.random(samples.shape, np.float32) < 0.05] = np.nan
    return samples


def awkward_samples(length: int, seed: int = 0) -> Floats:
    samples = typical_samples(2, 8, length, seed)
    nothing, only_first, gone_quiet, infinite, constant, huge, high_level, tied = samples[0]
    nothing[:] = only_first[1:] = gone_quiet[length // 3 :] = np.nan
    infinite[::3], infinite[1::7] = np.inf, -np.inf
    constant[:] = -0.1
    huge *= 1e36
    high_level += 1e6
    tied.round(out=tied)
    return samples


def summaries_agree(found: WindowSummary, expected: WindowSummary) -> bool:
    """Both sum in double, though in different orders, so they differ by float32's rounding at most."""
    return bool(np.allclose(found, expected, rtol=1e-6, atol=1e-9, equal_nan=True))
