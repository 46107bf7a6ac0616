"""The learning figures in docs/results.md, from the proxy's own forecaster and learner, without HTTP.

python -m benchmarks.learning wordy TEST_DIR
python -m benchmarks.learning retraining DATA_DIR --models DIR SOURCE...
python -m benchmarks.learning mix DATA_DIR --models DIR --earlier BUNDLE
python -m benchmarks.learning cost TEST_DIR
"""

import asyncio
import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.replay import model_without, replaying, unnamed_rows
from benchmarks.simulated import runs
from benchmarks.simulated.latencies import LOAD, latency, short
from corpus.labels import AGENTS, REAL_PROMPTS, THINKING, Row, sources_in
from policies.estimates.length import Length
from policies.simulation import workload
from policies.simulation.workload import Request
from predictor import Forecast
from predictor.learning.observations import Ending
from predictor.scoring import score
from sidecar.app import run
from sidecar.protocols.reading import BYTES_PER_TOKEN

_WORDINESS, _CALIBRATING_REQUESTS, _LEARNING_REQUESTS, _WARMING_REQUESTS = 3, 200, 2000, 500
_MOST_SCORED, _FEWEST_SCORED, _SHUFFLES = 2000, 100, 5
_MIX_REQUESTS, _MIX_SEEDS = 20_000, 3
_MIX = {REAL_PROMPTS: 0.4, AGENTS: 0.45, THINKING[:2]: 0.15}  # shares of the requests
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_models_option = click.option(
    "--models", type=Path, required=True, help="Keeps the models trained without each source."
)


def shuffled(rows: Sequence[Row], seed: int = 0) -> list[Row]:
    return random.Random(seed).sample(rows, len(rows))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("test_dir", type=_DIRECTORY)
def wordy(test_dir: Path) -> None:
    """An unknown model gives the real answers at three times their length. 200 teach; the rest are scored."""
    names = sources_in(test_dir)
    sources = {name: unnamed_rows(test_dir, name) for name in names}
    sources["real prompts"] = [row for name in REAL_PROMPTS for row in sources[name]]
    sources["all"] = [row for name in names for row in sources[name]]
    table = _table("raw error", "best factor's", "calibrated", "over best", "worst shuffle", "cut", "covered")
    for name, rows in sources.items():
        if len(rows) >= _CALIBRATING_REQUESTS + _FEWEST_SCORED:
            errors = [asyncio.run(wordy_errors(shuffled(rows, seed))) for seed in range(_SHUFFLES)]
            raw, best, calibrated, covered = np.mean(errors, axis=0)
            table.add_row(
                name,
                *(f"{tokens:,.0f}" for tokens in (raw, best, calibrated)),
                *(
                    f"{ratio - 1:+.1%}"
                    for ratio in (calibrated / best, max(each[2] / each[1] for each in errors))
                ),
                *(f"{share:.0%}" for share in (1 - calibrated / raw, covered)),
            )
    Console(width=110).print(table)


async def wordy_errors(rows: Sequence[Row], model: Path | None = None) -> tuple[float, float, float, float]:
    """Mean absolute errors: raw, with the best factor in hindsight, and calibrated. Then coverage."""
    rows = [
        row._replace(tokens=_WORDINESS * row.tokens) for row in rows[: _CALIBRATING_REQUESTS + _MOST_SCORED]
    ]
    taught, scored = rows[:_CALIBRATING_REQUESTS], rows[_CALIBRATING_REQUESTS:]
    async with replaying(model) as replay:
        replay.teach(taught)
        estimates = [replay.estimate(row) for row in scored]
    tokens, raw = np.array([row.tokens for row in scored]), np.array([each.raw.p50 for each in estimates])
    p10, p50, p90, _ = np.array([each.answer for each in estimates]).T
    # The factor with the least absolute error is the median ratio, weighted by the forecasts.
    order = np.argsort(tokens / raw)
    best = (tokens / raw)[order][np.searchsorted(raw[order].cumsum(), raw.sum() / 2)]
    before, rescaled, after = (float(np.abs(each - tokens).mean()) for each in (raw, best * raw, p50))
    return before, rescaled, after, float(np.mean((p10 <= tokens) & (tokens <= p90)))


@main.command()
@click.argument("data_dir", type=_DIRECTORY)
@click.argument("sources", nargs=-1, required=True)
@_models_option
def retraining(data_dir: Path, sources: tuple[str, ...], models: Path) -> None:
    """From a model that never saw a source: replays 2,000 of its training rows, scores its test rows."""
    table = _table("left out", "by default", "retrained too", "trained on it")
    for source in sources:
        traffic = shuffled(unnamed_rows(data_dir / "lengths", source))[:_LEARNING_REQUESTS]
        test, model = (
            unnamed_rows(data_dir / "test", source),
            model_without(source, data_dir / "lengths", models),
        )
        taus = (
            _tau(test, model),
            _tau(test, model, traffic),
            _tau(test, model, traffic, retrains=True),
            _tau(test, None),
        )
        table.add_row(source, *(f"{asyncio.run(tau):.3f}" for tau in taus))
    Console(width=110).print(table)


async def _tau(
    test: Sequence[Row], model: Path | None, traffic: Sequence[Row] = (), *, retrains: bool = False
) -> float:
    async with replaying(model, retrains=retrains) as replay:
        for row in traffic:
            replay.teach([row])
            if replay.learner.retraining_is_due:
                await replay.learner.retrain()
        return score(replay.forecast(test)).tau or 0.0


@main.command()
@click.argument("data_dir", type=_DIRECTORY)
@_models_option
@click.option("--earlier", type=_DIRECTORY, required=True, help="The first release's predictor/bundled.")
def mix(data_dir: Path, models: Path, earlier: Path) -> None:
    """Simulates chat, agents' steps and thinking on one slot, with each kind of forecast."""
    shares = {source: share / len(kind) for kind, share in _MIX.items() for source in kind}
    test = {source: unnamed_rows(data_dir / "test", source) for source in shares}
    forecasts: dict[str, dict[str, list[Forecast]]] = {}
    for source, rows in test.items():
        warming = unnamed_rows(data_dir / "lengths", source)[:_WARMING_REQUESTS]
        left_out = model_without(source, data_dir / "lengths", models)
        for name, setup in {
            "earlier model, cold": (earlier, [], _untold(rows)),
            "earlier model, today's learning": (earlier, _untold(warming), _untold(rows)),
            "left out, cold": (left_out, [], rows),
            "left out, learned": (left_out, warming, rows),
            "bundled, learned": (None, warming, rows),
        }.items():
            forecasts.setdefault(name, {})[source] = asyncio.run(_forecasts(*setup))
        forecasts.setdefault("true lengths", {})[source] = [Forecast(*[row.tokens] * 4) for row in rows]

    def latencies(policy: str, lengths: dict[str, list[Forecast]], seed: int) -> list[float]:
        rng, requests = random.Random(seed), []
        for source in rng.choices(list(shares), list(shares.values()), k=_MIX_REQUESTS):
            row = test[source][at := rng.randrange(len(test[source]))]
            new_tokens = len(row.prompt.turns[-1].text) // BYTES_PER_TOKEN  # the rest is taken to be cached
            requests.append(
                Request(
                    prompt_tokens=new_tokens + 1,
                    output_tokens=max(row.tokens, 1),
                    length=Length(*lengths[source][at]),
                )
            )
        rows = runs.run(policy, workload.as_poisson(requests, LOAD, runs.ENGINE, seed)).rows
        return [latency(rows).mean, latency(short(rows)).p50, latency(rows).p99]

    table = _table("mean", "short p50", "p99")
    fifo = np.array([latencies("fifo", forecasts["true lengths"], seed) for seed in range(_MIX_SEEDS)])
    table.add_row("fifo", *(f"{seconds:.1f} s" for seconds in fifo.mean(axis=0)))
    for name, lengths in forecasts.items():
        ratios = np.array([latencies("fair", lengths, seed) for seed in range(_MIX_SEEDS)]) / fifo
        table.add_row(name, *(f"{ratio:.3f}" for ratio in ratios.mean(axis=0)))
    Console(width=110).print(table)


def _untold(rows: Sequence[Row]) -> list[Row]:
    """The first release did not find out that a model thinks unasked."""
    return [row._replace(prompt=dataclasses.replace(row.prompt, thinking=None)) for row in rows]


async def _forecasts(model: Path | None, warming: Sequence[Row], rows: Sequence[Row]) -> list[Forecast]:
    async with replaying(model) as replay:
        replay.teach(warming)
        return [outcome.forecast for outcome in replay.forecast(rows)]


@main.command()
@click.argument("test_dir", type=_DIRECTORY)
def cost(test_dir: Path) -> None:
    """The event loop's processor time for a request, and what a retraining on a full set costs."""
    rows = shuffled([row for name in REAL_PROMPTS for row in unnamed_rows(test_dir, name)])
    run(_cost(rows))


async def _cost(rows: Sequence[Row]) -> None:
    def report(name: str, work: Callable[[int], object]) -> None:
        def one_pass_us() -> float:
            started_s = time.process_time()
            for index in range(len(rows)):
                work(index)
            return (time.process_time() - started_s) / len(rows) * 1e6

        click.echo(f"{name:44}{statistics.median(one_pass_us() for _ in range(5)):7.1f} µs")

    async with replaying(retrains=True) as replay:
        learner, prior = replay.learner, replay.learner.generations[0].predictor
        estimates = [replay.estimate(row) for row in rows]
        report(
            "learning from an answer",
            lambda at: learner.learn(estimates[at], rows[at].tokens, Ending.FINISHED),
        )
        report("the model's forecast alone", lambda at: prior.predict(rows[at].prompt))
        report("a calibrated estimate", lambda at: replay.estimate(rows[at]))
        started_s, longest_pause_s = time.monotonic(), 0.0
        retraining = asyncio.create_task(learner.retrain())
        while not retraining.done():
            slept_at_s = time.monotonic()
            await asyncio.sleep(0.001)
            longest_pause_s = max(longest_pause_s, time.monotonic() - slept_at_s)
        click.echo(
            f"retraining on {len(learner.observations):,} observations: {time.monotonic() - started_s:.1f} s,"
            f" during which the event loop paused for at most {longest_pause_s * 1000:.0f} ms"
        )
        if learner.counts.promoted:
            report("a calibrated estimate from a learned model", lambda at: replay.estimate(rows[at]))


def _table(*headings: str) -> Table:
    table = Table("source", box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


if __name__ == "__main__":
    main()
