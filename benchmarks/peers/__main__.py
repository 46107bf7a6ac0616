"""Measures what nginx, vllm-router, LiteLLM and Headway cost before one mock. Installs the first three."""

import functools
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks.peers import fronts, measures, report
from benchmarks.peers.report import DEFAULTS, FIFO, LITELLM, NGINX, ROUTER
from sidecar.app import run
from sidecar.http.open_files import allow_many_connections
from testbed import servers
from testbed.clients.litellm import LiteLlm

_FRONTS: dict[str, Callable[[str], servers.Server]] = {
    NGINX: fronts.Nginx,
    ROUTER: fronts.VllmRouter,
    LITELLM: fronts.litellm_before,
    FIFO: functools.partial(fronts.Headway, flags=("--policy", "fifo")),
    DEFAULTS: fronts.Headway,
}
_STREAMS, _LITELLM_STREAMS = 200, 5  # it cannot keep up with more
_SECONDS = 2.0


async def _requests(front: servers.Server, mock: fronts.Mock) -> measures.Figures:
    return (
        await measures.idle_memory(front, mock)
        | await measures.added_latency(front, mock, _SECONDS)
        | await measures.request_cpu(front, mock, _SECONDS)
    )


async def _chunks(front: servers.Server, mock: fronts.Mock) -> measures.Figures:
    return await measures.chunk_cpu(front, mock, _LITELLM_STREAMS if isinstance(front, LiteLlm) else _STREAMS)


def _run_round(names: list[str], mock: fronts.Mock, results: report.Results) -> None:
    """The proxies take turns at each measure. Each is started anew for it, and runs alone."""
    for measure in (_requests, _chunks, measures.burst):
        for name in names:
            with fronts.on_own_core(_FRONTS[name](mock.url)) as front:
                results.add(name, run(measure(front, mock)))
    with fronts.on_own_core(
        fronts.Headway(mock.url, flags=("--slots", str(measures.BURST_STREAMS)))
    ) as front:
        results.add(report.WITH_SLOTS, run(measures.burst(front, mock)))
    with fronts.on_own_core(fronts.Headway(mock.url, flags=("--slots", "1"))) as headway:
        results.add(DEFAULTS, run(measures.long_queue(headway, mock)))
    results.add(report.DIRECT, run(measures.burst(mock, mock)))
    results.add(DEFAULTS, measures.start_up())


@click.command(help=__doc__)
@click.option(
    "--rounds", type=click.IntRange(1), default=5, show_default=True, help="LiteLLM runs in the first."
)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Write the plot to this image.")
def main(rounds: int, plot: Path | None) -> None:
    allow_many_connections()
    fronts.leave_first_core()
    results = report.Results()
    with fronts.Mock() as mock:
        for number in range(rounds):
            click.echo(f"Round {number + 1} of {rounds}", err=True)
            names = [name for name in _FRONTS if name != LITELLM or not number]
            _run_round(names[::-1] if number % 2 else names, mock, results)
    click.echo("\n\n".join((report.setting(), report.figures_table(results), report.targets_table(results))))
    if plot:
        report.plot(results, plot)


if __name__ == "__main__":
    main()
