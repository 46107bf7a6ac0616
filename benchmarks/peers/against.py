"""Measures the CPU for a request and a chunk, beside that of another checkout such as a release."""

import statistics
from pathlib import Path

import click

from benchmarks.peers import fronts, measures
from sidecar.app import run
from sidecar.http.open_files import allow_many_connections

_HERE = Path(__file__).parents[2]
_SECONDS, _STREAMS = 2.0, 200


def _measure(checkout: Path, mock: fronts.Mock) -> measures.Figures:
    def started(*flags: str) -> fronts.Headway:
        return fronts.Headway(mock.url, flags=flags, environment={"PYTHONPATH": str(checkout.resolve())})

    figures = {}
    for name, flags in (("A request", ()), ("A request under fifo", ("--policy", "fifo"))):
        with fronts.on_own_core(started(*flags)) as front:
            figures[name] = run(measures.request_cpu(front, mock, _SECONDS))["request_cpu_us"]
    with fronts.on_own_core(started()) as front:
        figures["A chunk"] = run(measures.chunk_cpu(front, mock, _STREAMS))["chunk_cpu_us"]
    return figures


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
def main(other: Path, rounds: int) -> None:
    if not (other / "sidecar" / "__main__.py").exists():  # or the installed Headway would run in its place
        raise click.BadParameter("is not a checkout of Headway", param_hint="OTHER")
    allow_many_connections()
    fronts.leave_first_core()
    ours: list[measures.Figures] = []
    theirs: list[measures.Figures] = []
    with fronts.Mock() as mock:
        for number in range(rounds):
            for checkout, found in ((_HERE, ours), (other, theirs))[:: -1 if number % 2 else 1]:
                found.append(_measure(checkout, mock))
    click.echo("| CPU | Here, µs | There, µs | Ratio | Range |\n|---|--:|--:|--:|--:|")
    for name in ours[0]:
        here, there = ([each[name] for each in found] for found in (ours, theirs))
        ratios = [one / another for one, another in zip(here, there, strict=True)]
        medians = " | ".join(f"{statistics.median(each):.3g}" for each in (here, there, ratios))
        click.echo(f"| {name} | {medians} | {min(ratios):.2f} to {max(ratios):.2f} |")


if __name__ == "__main__":
    main()
