"""Forty agents and some chat on a simulated vLLM, in real time: directly, and through `headway serve`."""

import contextlib
import statistics

import click

from benchmarks.no_harm.stand_in import StandIn
from benchmarks.runs.agents import Agents, Outcome, play
from policies.simulation.batching_spec import BatchingSpec
from sidecar.tools.demo.server import MODEL
from testbed.servers import Headway
from testbed.servers.scraping import sample_values

ENGINE = BatchingSpec(max_running=64, kv_tokens=120_000)
AGENTS = Agents(
    count=40,
    steps=(6, 14),
    system_tokens=1500,
    task_tokens=1200,
    step_tokens=1200,
    output_tokens=25,
    chat_every_s=0.5,
)


def measure(seed: int, *, proxied: bool = False, max_runs: int | None = None) -> tuple[Outcome, float]:
    """With the share of prompt tokens that the engine found cached."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(StandIn(ENGINE))
        front = stack.enter_context(Headway(engine.url)) if proxied else engine
        runs = AGENTS.bodies(MODEL, {"output_tokens": AGENTS.output_tokens}, seed)
        outcome = play(front.port, AGENTS, runs, max_runs)
        hits, queries = (
            sample_values(engine.url, f"vllm:prefix_cache_{each}_total", {})[0]
            for each in ("hits", "queries")
        )
        return outcome, hits / queries


@click.command("stand-in", help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Through Headway.")
@click.option(
    "--cap", "caps", type=click.IntRange(min=1), multiple=True, help="Also try this fixed cap on runs."
)
def stand_in(rounds: int, caps: tuple[int, ...]) -> None:
    direct, hit_share = measure(0)

    def show(name: str, outcome: Outcome, hit_share: float) -> None:
        cells = [
            f"{summary(outcome.runs_s):.1f} s ({summary(direct.runs_s) / summary(outcome.runs_s):.2f})"
            for summary in (max, statistics.fmean)
        ]
        chat_s = outcome.chat_first_token_s
        cells += [f"{chat_s:.2f} s ({chat_s / direct.chat_first_token_s:.3f})", f"{hit_share:.2f}"]
        click.echo(f"| {name} | {' | '.join(cells)} |")

    click.echo("| | All runs done (times sooner) | Mean run | Chat's first token (of direct) | Hits |")
    click.echo("|---|--:|--:|--:|--:|")
    show("Direct", direct, hit_share)
    for cap in caps:
        show(f"At most {cap} runs", *measure(0, max_runs=cap))
    for seed in range(rounds):
        show("Headway", *measure(seed, proxied=True))
