"""How good a set of forecasts is. Imports SciPy, so serving never imports this module."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from predictor.forecast import Forecast

SHORT_BELOW_TOKENS = 200
LONG_FROM_TOKENS = 800


class Outcome(NamedTuple):
    forecast: Forecast
    tokens: float


class Scores(NamedTuple):
    """None where the outcomes cannot give a score. Ranks use the mean, as the scheduler does."""

    rows: int
    tau: float | None  # Kendall's tau-b
    tau_p50: float | None  # the same, had the median been used
    short_long_pairs: float | None  # the share of short-long pairs in the right order; a tie counts half
    coverage: float  # the share of answers from p10 to p90
    p50_error_tokens: float  # mean absolute error
    mean_ratio: float | None  # forecast tokens over actual tokens, in total


def score(outcomes: Sequence[Outcome]) -> Scores:
    p10, p50, p90, mean = np.array([outcome.forecast for outcome in outcomes]).T
    tokens = np.array([outcome.tokens for outcome in outcomes])
    short, long = mean[tokens < SHORT_BELOW_TOKENS], mean[tokens >= LONG_FROM_TOKENS]
    pairs = len(short) * len(long)
    return Scores(
        rows=len(outcomes),
        tau=_tau(mean.tolist(), tokens.tolist()),
        tau_p50=_tau(p50.tolist(), tokens.tolist()),
        short_long_pairs=float(stats.mannwhitneyu(long, short).statistic / pairs) if pairs else None,
        coverage=float(np.mean((p10 <= tokens) & (tokens <= p90))),
        p50_error_tokens=float(np.abs(p50 - tokens).mean()),
        mean_ratio=float(mean.sum() / tokens.sum()) if tokens.any() else None,
    )


def _tau(forecasts: list[float], tokens: list[float]) -> float | None:
    if len(set(forecasts)) < 2 or len(set(tokens)) < 2:
        return None
    return float(stats.kendalltau(forecasts, tokens).statistic)
