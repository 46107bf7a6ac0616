"""One workload under several policies, as a table, JSON or CSV. The first run is the baseline."""

import csv
import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import orjson
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from policies.job import ServiceClass
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.call import SimulatedRow
from policies.simulation.report import SHORT_TOKENS, RunSummary, Spread, group, spread, summarize_runs
from policies.simulation.simulator import Result
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import Request, offered_load
from sidecar.text import printable
from sidecar.tools.run_table import print_run_table

ORACLE = "oracle"
_FORMULA_SIGNS = ("=", "+", "-", "@")  # a spreadsheet would run such a cell


@dataclass(frozen=True, slots=True)
class Comparison:
    requests: list[Request]
    engine: EngineSpec | BatchingSpec
    results: Mapping[str, Result]  # by policy

    def groups(self) -> Iterator[tuple[str, dict[str, list[SimulatedRow]]]]:
        """Each policy's rows for all requests, for each size, and for each class if there are several."""
        places: dict[str, list[int]] = {name: [] for name in ("all", "short", "long", *ServiceClass)}
        for place, request in enumerate(self.requests):
            for name in ("all", _size(request), request.service_class):
                places[name].append(place)
        for name, members in places.items():
            if name == "all" or 0 < len(members) < len(self.requests):
                rows = {
                    policy: [run.rows[place] for place in members] for policy, run in self.results.items()
                }
                yield str(name), rows

    def agent_runs(self) -> list[list[int]]:
        """The places of each run's steps."""
        places: dict[Hashable, list[int]] = {}
        for place, request in enumerate(self.requests):
            if request.session is not None:
                places.setdefault(request.session, []).append(place)
        return list(places.values())

    def run_summaries(self) -> dict[str, RunSummary]:
        """By policy. Empty if the workload has no runs."""
        summaries = {}
        if places := self.agent_runs():
            for policy, result in self.results.items():
                runs = [[result.rows[place] for place in run] for run in places]
                cached_tokens = sum(row.cached_tokens for run in runs for row in _completed(run))
                summaries[policy] = summarize_runs(runs, cached_tokens)
        return summaries

    def describe(self) -> str:
        load = offered_load(self.requests, self.engine)
        arrivals = "in one burst" if load == float("inf") else f"at load {load:.2f}"
        if runs := len(self.agent_runs()):
            arrivals = f"with {runs:,} run{'s' * (runs > 1)}, started {arrivals}"
        return f"Simulated: {len(self.requests):,} requests {arrivals}; {_described(self.engine)}"


def _described(engine: EngineSpec | BatchingSpec) -> str:
    if isinstance(engine, BatchingSpec):
        return f"a model of vLLM with a cache of {engine.kv_tokens:,} tokens"
    return (
        f"{engine.slots} slot{'s' * (engine.slots > 1)}, prefill {engine.prefill_tokens_per_s:,.0f} "
        f"and decode {engine.decode_tokens_per_s:,.1f} tokens/s"
    )


def as_json(comparison: Comparison) -> str:
    groups, summaries = dict(comparison.groups()), comparison.run_summaries()
    runs = [
        {
            "policy": policy,
            "model_loads": result.loads,
            "refused": Counter(row.error for row in result.rows if row.error),
            "groups": {name: group(_completed(rows[policy])) for name, rows in groups.items()},
            **({"agent_runs": summaries[policy]} if summaries else {}),
        }
        for policy, result in comparison.results.items()
    ]
    report = {
        "simulated": True,
        "requests": len(comparison.requests),
        "load": offered_load(comparison.requests, comparison.engine),  # null for a burst
        "engine": comparison.engine,
        "runs": runs,
    }
    return orjson.dumps(report, option=orjson.OPT_INDENT_2).decode()


def print_table(comparison: Comparison, console: Console) -> None:
    headings = ("refused", "p50", "p95", "p99", "mean", "p50\nratio", "p99\nratio")
    table = Table(
        "requests",
        Column("policy", overflow="fold"),
        *(Column(heading, justify="right", no_wrap=True) for heading in headings),
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    for name, runs in comparison.groups():
        latencies = [spread(row.latency_s for row in _completed(rows)) for rows in runs.values()]
        for number, ((policy, rows), latency) in enumerate(zip(runs.items(), latencies, strict=True)):
            refused = f"{len(rows) - len(_completed(rows)):,}"
            table.add_row(
                "" if number else name, Text(printable(policy)), refused, *_cells(latency, latencies[0])
            )
        table.add_section()
    console.print(Text(comparison.describe()), soft_wrap=True)
    console.print(table)
    baseline = printable(next(iter(comparison.results)))
    console.print(Text(f"Latency in seconds, of those not refused. Ratios are to {baseline}."))
    console.print(Text(f"Short: under {SHORT_TOKENS} output tokens. The {ORACLE} is sjf with true lengths."))
    if isinstance(comparison.engine, EngineSpec) and comparison.engine.slots_per_model:
        loads = ", ".join(f"{printable(policy)} {run.loads:,}" for policy, run in comparison.results.items())
        console.print(Text(f"Model loads: {loads}."))
    if summaries := comparison.run_summaries():
        print_run_table("policy", summaries, console)


def export_rows(comparison: Comparison, path: Path) -> None:
    """A line for each request of each run: the columns of `headway bench`, then ours. Raises `OSError`."""
    names = [field.name for field in dataclasses.fields(SimulatedRow)]
    run_of = {place: number for number, run in enumerate(comparison.agent_runs()) for place in run}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["run", "size", *names, *["agent_run"] * bool(run_of)])
        for policy, result in comparison.results.items():
            for request, row in zip(comparison.requests, result.rows, strict=True):
                cells = (_inert(getattr(row, name)) for name in names)
                writer.writerow([policy, _size(request), *cells, *[run_of.get(row.request)] * bool(run_of)])


def _inert(value: object) -> object:
    """Clients name their own tenants."""
    if not isinstance(value, str):
        return value
    return "'" * value.startswith(_FORMULA_SIGNS) + printable(value)


def _size(request: Request) -> str:
    return "short" if request.output_tokens < SHORT_TOKENS else "long"


def _completed(rows: list[SimulatedRow]) -> list[SimulatedRow]:
    return [row for row in rows if row.error is None]


def _cells(latency: Spread | None, baseline: Spread | None) -> list[str]:
    if latency is None:
        return ["-"] * 6
    times = [f"{time_s:,.{2 if time_s < 10 else 1}f}" for time_s in dataclasses.astuple(latency)]
    if baseline is None or not baseline.p50:
        return [*times, "-", "-"]
    return [*times, f"{latency.p50 / baseline.p50:.2f}", f"{latency.p99 / baseline.p99:.2f}"]
