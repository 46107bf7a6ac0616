"""Forecasts for requests that have no text, drawn to be as good as the bundled predictor's and no better.

Each answer's rank among the others is blurred with noise. The forecast is then the spread of lengths that
such a blurred rank implies, so it is calibrated to the workload, as a trained predictor would be.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from policies.estimates.length import Length

KENDALL_TAU = 0.49  # the bundled predictor's, on real people's prompts that it did not train on
_POINTS_IN_A_MEAN = 32


def drawn_forecasts(output_tokens: Sequence[int], seed: int) -> list[Length]:
    rng = np.random.default_rng(seed)
    tokens, count = np.array(output_tokens), len(output_tokens)
    ranks = np.lexsort((rng.random(count), tokens)).argsort()  # ties fall at random
    correlation = math.sin(math.pi / 2 * KENDALL_TAU)
    noise = math.sqrt(1 - correlation**2)
    signal = correlation * ndtri((ranks + 0.5) / count) + noise * rng.standard_normal(count)

    chances = np.concatenate([[0.1, 0.5, 0.9], (np.arange(_POINTS_IN_A_MEAN) + 0.5) / _POINTS_IN_A_MEAN])
    implied = ndtr(correlation * signal[:, None] + noise * ndtri(chances))
    lengths = np.interp(implied, np.linspace(0, 1, count), np.sort(tokens))
    figures = np.column_stack([lengths[:, :3], lengths[:, 3:].mean(axis=1)])
    return [Length(*row) for row in figures.tolist()]
