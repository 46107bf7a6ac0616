"""The reliability plot: do the forecast quantiles and mean match what happened?"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from predictor.forecast import Forecast
from predictor.scoring import Outcome

_MOST_BINS = 10
_FEWEST_IN_A_BIN = 20


def plot_reliability(outcomes: Sequence[Outcome], path: Path) -> None:
    """Bins the outcomes by each figure in turn. The path's suffix sets the image format."""
    forecasts = np.array([outcome.forecast for outcome in outcomes])
    tokens = np.array([outcome.tokens for outcome in outcomes])
    bin_count = min(_MOST_BINS, max(1, len(tokens) // _FEWEST_IN_A_BIN))

    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    for name, quantile, column in zip(Forecast._fields, (0.1, 0.5, 0.9, None), forecasts.T, strict=True):
        bins = np.array_split(np.argsort(column), bin_count)
        actual = [np.quantile(tokens[rows], quantile) if quantile else tokens[rows].mean() for rows in bins]
        axes.plot([column[rows].mean() for rows in bins], np.maximum(actual, 1), marker="o", label=name)
    axes.set(xscale="log", yscale="log", title=f"Reliability over {len(tokens):,} answers")
    axes.set(xlabel="Forecast, tokens", ylabel="The same figure of the actual answers, tokens")
    ends = (min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1]))
    axes.plot(ends, ends, color="grey", linestyle=":", label="perfect")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ScalarFormatter())
    axes.legend()
    figure.savefig(path)
