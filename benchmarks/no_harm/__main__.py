"""Runs the same workloads directly and through `headway serve` with default settings, and fails on any harm.

Both sides run at the same time, each on a new engine, and do the same work. Throughput and mean latency are
given over the direct side's. The whole matrix takes about 12 minutes, and needs two quiet cores.
"""

import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import click
import orjson

from benchmarks.no_harm import matrix, overload, report
from benchmarks.no_harm.sides import Result, run_together
from benchmarks.no_harm.stand_in import CHECKOUT
from policies.simulation.report import summarize
from sidecar.errors import BadInput
from sidecar.http.open_files import allow_many_connections
from testbed import servers

FORMAT_VERSION = 1
_CELLS = matrix.cells(seed=0)


def _batches(cells: Sequence[matrix.Cell]) -> list[list[matrix.Cell]]:
    """Stand-ins mostly sleep, so most of a stand-in's cells run at once."""
    light = [cell for cell in cells if not cell.runs_alone]
    names = dict.fromkeys(cell.backend.name for cell in light)
    together = [[cell for cell in light if cell.backend.name == name] for name in names]
    return together + [[cell] for cell in cells if cell.runs_alone]


def _run_matrix(cells: Sequence[matrix.Cell], checkout: Path | None) -> tuple[bool, dict[str, Any]]:
    if any(not cell.backend.simulated for cell in cells):
        if not servers.are_installed():
            raise click.ClickException(servers.NOT_INSTALLED)
        if len(os.sched_getaffinity(0)) < 2:
            raise click.ClickException("real engines need two cores: one for each side")
    results: list[Result] = []
    began_s, numbers = time.monotonic(), itertools.count(1)
    for batch in _batches(cells):
        click.echo(f"Running {', '.join(cell.name for cell in batch)} on {batch[0].backend.name}", err=True)
        ended, busy = run_together(batch, checkout)
        for result in ended:
            lasted = " and ".join(
                f"{summarize(rows).duration_s:.1f}" for rows in (result.direct, result.other)
            )
            progress = f"{next(numbers)}/{len(cells)} {result.cell.name}, {lasted} s"
            click.echo(f"  {progress}: {report.outcome(result)}", err=True)
        click.echo(f"  the machine was {busy:.0%} busy; {time.monotonic() - began_s:.0f} s so far", err=True)
        results += ended
    failed = sum(bool(result.verdict.faults) for result in results)
    click.echo("\n".join(report.table(results)))
    click.echo(f"\n{failed} of {len(results)} cells fail{'' if checkout else ', with both sides direct'}.")
    return not failed, {"cells": report.as_json(results)}


def _run_overload(trace: Path, checkout: Path | None, seed: int) -> tuple[bool, dict[str, Any]]:
    try:
        requests = overload.overloading(trace, seed)
    except BadInput as error:
        raise click.BadParameter(str(error), param_hint="--overload") from error
    span_s = requests[-1].arrival_s
    click.echo(f"Sending {len(requests)} requests in {span_s:.0f} s, at load {overload.LOAD}", err=True)
    comparisons = overload.compare(requests, checkout, seed)
    click.echo("\n".join(overload.table(comparisons)))
    passes = not checkout or comparisons[0].passes
    if checkout:
        goal = f"{overload.MIN_GAIN:g} times as many on target, within the bound, and none refused or cut"
        click.echo(f"\nThe real proxy {'meets' if passes else 'MISSES'} the goal: {goal}.")
    return passes, {"trace": trace.name, "requests": len(requests), "overload": comparisons}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--backend",
    "backends",
    type=click.Choice(list(dict.fromkeys(cell.backend.name for cell in _CELLS))),
    multiple=True,
    help="Default: all. The first three are real.",
)
@click.option(
    "--workload",
    "workloads",
    type=click.Choice(list(dict.fromkeys(cell.name for cell in _CELLS))),
    multiple=True,
    help="Default: all.",
)
@click.option(
    "--overload",
    "trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="TRACE",
    help=f"In place of the matrix, send this trace at {overload.LOAD} times the simulated vLLM's saturation.",
)
@click.option("--control", is_flag=True, help="Run direct against direct, to show the method's own noise.")
@click.option(
    "--checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Run `headway serve` from another checkout, such as a release.",
)
@click.option("--out", type=click.File("wb", lazy=False), help="Write the results as JSON.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(
    backends: Sequence[str],
    workloads: Sequence[str],
    trace: Path | None,
    control: bool,
    checkout: Path | None,
    out: BinaryIO | None,
    seed: int,
) -> None:
    if checkout and not (checkout / "sidecar" / "__main__.py").exists():  # or the installed one would run
        raise click.BadParameter("is not a checkout of Headway", param_hint="--checkout")
    if checkout and control:
        raise click.UsageError("--control runs no Headway, so it takes no --checkout")
    if trace and (backends or workloads):
        raise click.UsageError("--overload has its own backend and workload")
    cells = [
        cell
        for cell in matrix.cells(seed)
        if (not backends or cell.backend.name in backends) and (not workloads or cell.name in workloads)
    ]
    if not cells:
        raise click.UsageError("none of these workloads runs before these backends")
    allow_many_connections()
    checkout = None if control else checkout or CHECKOUT
    passes, results = _run_overload(trace, checkout, seed) if trace else _run_matrix(cells, checkout)
    if out:
        out.write(orjson.dumps({"version": FORMAT_VERSION, "control": control, "seed": seed} | results))
    raise SystemExit(0 if passes else 1)


if __name__ == "__main__":
    main()
