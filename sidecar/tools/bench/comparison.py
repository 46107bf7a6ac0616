"""Runs side by side, as tables or JSON. The first run is the baseline."""

from collections.abc import Sequence

import orjson
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from policies.simulation.report import (
    SHORT_TOKENS,
    Group,
    LatencySummary,
    RunSummary,
    summarize,
    summarize_runs,
)
from sidecar.text import printable
from sidecar.tools.bench.runs import Run
from sidecar.tools.run_table import print_run_table

_PERCENTILES = ("p50", "p95", "p99")
_ERRORS_SHOWN = 5  # causes for each run


def as_json(runs: Sequence[Run]) -> str:
    report = [
        {"url": run.url, "models": run.models, "summary": summary}
        | ({"agent_runs": _run_summary(run)} if run.agent_runs else {})
        for run, summary in zip(runs, _summaries(runs), strict=True)
    ]
    return orjson.dumps({"workload": runs[0].workload, "runs": report}, option=orjson.OPT_INDENT_2).decode()


def print_tables(runs: Sequence[Run], console: Console) -> None:
    summaries = _summaries(runs)
    console.print(_throughput_table(runs, summaries))
    console.print(_latency_table(summaries))
    console.print(Text(f"Times are seconds. Short: under {SHORT_TOKENS} output tokens in run 1."))
    if runs[0].agent_runs:
        print_run_table(
            "run", {str(number): _run_summary(run) for number, run in enumerate(runs, 1)}, console
        )
    for number, summary in enumerate(summaries, start=1):
        for cause, count in list(summary.errors.items())[:_ERRORS_SHOWN]:
            console.print(Text(f"Run {number}, {count} failed: {printable(cause)}", style="red"))


def _summaries(runs: Sequence[Run]) -> list[LatencySummary]:
    return [summarize(run.rows, baseline=runs[0].rows) for run in runs]


def _run_summary(run: Run) -> RunSummary:
    return summarize_runs([[run.rows[place] for place in places] for places in run.agent_runs])


def _throughput_table(runs: Sequence[Run], summaries: Sequence[LatencySummary]) -> Table:
    names = [Column(name, overflow="fold") for name in ("run", "URL", "model")]
    table = _table(names, ["errors", "time", "req/s", "tokens/s"])
    for number, (run, summary) in enumerate(zip(runs, summaries, strict=True), start=1):
        table.add_row(
            str(number),
            Text(printable(run.url)),
            Text(printable(", ".join(run.models))),
            f"{sum(summary.errors.values())}/{summary.requests}",
            f"{summary.duration_s:.1f}",
            f"{summary.requests_per_s:.2f}",
            f"{summary.output_tokens_per_s:.1f}",
        )
    return table


def _latency_table(summaries: Sequence[LatencySummary]) -> Table:
    figures = [f"{measure}\n{percentile}" for measure in ("TTFT", "latency") for percentile in _PERCENTILES]
    table = _table([Column("size"), Column("run")], ["n", *figures])
    for size, baseline in summaries[0].by_size.items():
        for number, summary in enumerate(summaries, start=1):
            group = summary.by_size[size]
            times_s = _times_s(group)
            cells = ("-" if time_s is None else f"{time_s:.{3 if time_s < 10 else 1}f}" for time_s in times_s)
            table.add_row(size if number == 1 else "", str(number), str(group.completed), *cells)
            if number > 1:
                table.add_row("", f"{number}/1", "", *map(_ratio, times_s, _times_s(baseline)), style="bold")
        table.add_section()
    return table


def _table(labels: Sequence[Column], figures: Sequence[str]) -> Table:
    columns = (Column(name, justify="right", no_wrap=True) for name in figures)
    return Table(*labels, *columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)


def _times_s(group: Group) -> list[float | None]:
    return [
        None if spread is None else getattr(spread, percentile)
        for spread in (group.ttft_s, group.latency_s)
        for percentile in _PERCENTILES
    ]


def _ratio(value: float | None, baseline: float | None) -> str:
    return f"{value / baseline:.2f}x" if value is not None and baseline else "-"
