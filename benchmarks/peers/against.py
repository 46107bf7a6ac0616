"""Measures the CPU for a request and a chunk, beside that of another checkout such as a release.

A shared machine's speed drifts by more than the difference. So both run at once, on the same core.
"""

import asyncio
import functools
import statistics
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import click

from benchmarks.peers import fronts, measures
from sidecar.app import run
from sidecar.http.open_files import allow_many_connections

Measure: TypeAlias = Callable[[fronts.Headway, fronts.Mock], Awaitable[measures.Figures]]

_HERE = Path(__file__).parents[2]
_REQUESTS = functools.partial(measures.request_cpu, seconds=4.0)
_ROWS: dict[str, tuple[Sequence[str], Measure, str]] = {
    "A request": ((), _REQUESTS, "request_cpu_us"),
    "A request under `fifo`": (("--policy", "fifo"), _REQUESTS, "request_cpu_us"),
    "A chunk": ((), functools.partial(measures.chunk_cpu, streams=100), "chunk_cpu_us"),
}


def _side_by_side(checkouts: Sequence[Path], row: str, mock: fronts.Mock) -> list[float]:
    flags, measure, figure = _ROWS[row]
    one, other = (
        fronts.Headway(mock.url, flags=flags, environment={"PYTHONPATH": str(each.resolve())})
        for each in checkouts
    )

    async def both() -> list[float]:
        return [each[figure] for each in await asyncio.gather(measure(one, mock), measure(other, mock))]

    with fronts.on_own_core(one), fronts.on_own_core(other):
        return run(both())


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=6, show_default=True)
def main(other: Path, rounds: int) -> None:
    if not (other / "sidecar" / "__main__.py").exists():  # or the installed Headway would run in its place
        raise click.BadParameter("is not a checkout of Headway", param_hint="OTHER")
    allow_many_connections()
    fronts.leave_first_core()
    click.echo("| CPU | Here, µs | There, µs | Ratio | Range |\n|---|--:|--:|--:|--:|")
    with fronts.Mock() as mock:
        for row in _ROWS:
            steps = [-1 if number % 2 else 1 for number in range(rounds)]  # each goes first by turns
            pairs = [_side_by_side([_HERE, other][::step], row, mock)[::step] for step in steps]
            ratios = [here / there for here, there in pairs]
            here, there = map(statistics.median, zip(*pairs, strict=True))
            spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
            click.echo(f"| {row} | {here:.0f} | {there:.0f} | {spread} |")


if __name__ == "__main__":
    main()
