"""The table of agents' runs that `simulate` and `bench` both print."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from policies.simulation.report import RunSummary
from sidecar.text import printable


def print_run_table(heading: str, summaries: Mapping[str, RunSummary], console: Console) -> None:
    """The first summary is the baseline. `heading` says what their names are."""
    baseline = next(iter(summaries.values()))
    has_hits = baseline.cache_hit_share is not None
    figures = ["failed", "mean", "p50", "p99", "all\ndone", "mean\nratio", *["cache\nhits"] * has_hits]
    table = Table(
        Column(heading, overflow="fold"),
        *(Column(each, justify="right", no_wrap=True) for each in figures),
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    for name, summary in summaries.items():
        times, base = summary.completion_s, baseline.completion_s
        cells = [
            *((times.mean, times.p50, times.p99) if times else [None] * 3),
            summary.all_done_s,
            times.mean / base.mean if times and base and base.mean else None,
            *[summary.cache_hit_share] * has_hits,
        ]
        table.add_row(Text(printable(name)), f"{summary.failed:,}/{summary.runs:,}", *map(_cell, cells))
    console.print(Text("\nAgents' runs, in seconds from the first step's arrival to the last one's end:"))
    console.print(table)


def _cell(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:,.{2 if figure < 10 else 1}f}"
