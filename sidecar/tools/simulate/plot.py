"""A comparison's latency distributions: a panel for each group of requests, a line for each policy."""

import itertools
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from sidecar.tools.simulate.comparison import Comparison

_PANELS_IN_A_ROW = 3
_SHARES = np.linspace(0.005, 1, 400)
_LEAST_S = 0.001  # the axis is logarithmic
_STYLES = ("-", "--", "-.", ":")  # policies often coincide


def plot_latencies(comparison: Comparison, path: Path) -> None:
    """The path's suffix sets the image format. Raises `OSError`."""
    groups = list(comparison.groups())
    columns, rows = min(len(groups), _PANELS_IN_A_ROW), math.ceil(len(groups) / _PANELS_IN_A_ROW)
    figure = Figure(figsize=(max(4 * columns, 9), 3.2 * rows + 0.8), layout="constrained")
    figure.suptitle(comparison.describe())
    for number, (name, runs) in enumerate(groups, start=1):
        axes = figure.add_subplot(rows, columns, number)
        for (policy, members), style in zip(runs.items(), itertools.cycle(_STYLES)):
            latencies_s = [max(row.latency_s, _LEAST_S) for row in members if row.error is None]
            points_s = np.quantile(latencies_s, _SHARES) if latencies_s else np.ones_like(_SHARES)
            axes.plot(points_s, _SHARES * len(latencies_s) / len(members), style, label=policy)
        axes.set(
            title=name, xscale="log", xlabel="Latency, seconds", ylabel="Answered by then", ylim=(0, 1.02)
        )
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
    figure.savefig(path)
