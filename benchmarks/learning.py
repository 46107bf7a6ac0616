"""The learning figures in docs/results.md, from the proxy's own forecaster and learner, without HTTP.

python -m benchmarks.learning wordy TEST_DIR
python -m benchmarks.learning recovery TRAIN_DIR TEST_DIR --priors DIR SOURCE...
python -m benchmarks.learning cost TEST_DIR
"""

import asyncio
import contextlib
import dataclasses
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.conversations import REAL_PROMPT_FILES
from predictor import Prompt, load_predictor
from predictor.evaluation import train_without
from predictor.learning.accuracy import kendall_tau
from predictor.learning.observations import Ending
from sidecar.app import run
from sidecar.config import Settings
from sidecar.forecasting.forecaster import Forecaster
from sidecar.forecasting.learning.learner import Learner
from sidecar.record import Estimate
from sidecar.tools.examples import read_examples
from sidecar.tools.records import read_records

_WORDINESS, _CALIBRATING_REQUESTS, _LEARNING_REQUESTS = 3, 200, 2000
_MOST_SCORED, _FEWEST_SCORED, _SHUFFLES = 2000, 100, 5
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


class Row(NamedTuple):
    prompt: Prompt
    tokens: int


@dataclasses.dataclass
class Replay:
    forecaster: Forecaster
    learner: Learner

    def estimate(self, row: Row) -> Estimate:
        estimate = self.forecaster.estimate(row.prompt, "tenant")
        assert estimate is not None
        return estimate

    def teach(self, row: Row) -> None:
        self.learner.learn(self.estimate(row), row.tokens, Ending.FINISHED)

    def tau(self, rows: Sequence[Row]) -> float:
        return kendall_tau((self.estimate(row).answer.mean, row.tokens) for row in rows) or 0.0


@contextlib.asynccontextmanager
async def replaying(model: Path | None = None) -> AsyncIterator[Replay]:
    """A new installation. The learner's timers are not started, so the caller says when time passes."""
    load_predictor(model)  # raises, where the forecaster would fall back to the bundled model
    with tempfile.TemporaryDirectory() as state_dir:
        settings = Settings(model=model, state_dir=Path(state_dir))
        forecaster = Forecaster(settings)
        learner = Learner(settings, forecaster)
        try:
            yield Replay(forecaster, learner)
        finally:
            await learner.close()


def read_rows(directory: Path, source: str) -> list[Row]:
    lines = read_records(directory.glob(f"{source}.jsonl*"))
    if rows := [Row(line.prompt(), round(line.amount("output_tokens"))) for line in lines]:
        return rows
    raise click.UsageError(f"{directory} has no rows of {source}")


def shuffled(rows: Sequence[Row], seed: int = 0) -> list[Row]:
    return random.Random(seed).sample(rows, len(rows))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("test_dir", type=_DIRECTORY)
def wordy(test_dir: Path) -> None:
    """An unknown model gives the real answers at three times their length. 200 teach; the rest are scored."""
    names = sorted(path.name.partition(".")[0] for path in test_dir.glob("*.jsonl*"))
    sources = {name: read_rows(test_dir, name) for name in names}
    sources["real prompts"] = [row for name in REAL_PROMPT_FILES for row in sources[name]]
    sources["all"] = [row for name in names for row in sources[name]]
    table = _table("raw error", "best factor's", "calibrated", "over best", "worst shuffle", "cut", "covered")
    for name, rows in sources.items():
        if len(rows) >= _CALIBRATING_REQUESTS + _FEWEST_SCORED:
            runs = [asyncio.run(wordy_errors(shuffled(rows, seed))) for seed in range(_SHUFFLES)]
            raw, best, calibrated, covered = np.mean(runs, axis=0)
            table.add_row(
                name,
                *(f"{tokens:,.0f}" for tokens in (raw, best, calibrated)),
                *(f"{ratio - 1:+.1%}" for ratio in (calibrated / best, max(run[2] / run[1] for run in runs))),
                *(f"{share:.0%}" for share in (1 - calibrated / raw, covered)),
            )
    Console(width=110).print(table)


async def wordy_errors(rows: Sequence[Row], model: Path | None = None) -> tuple[float, float, float, float]:
    """Mean absolute errors: raw, with the best factor in hindsight, and calibrated. Then coverage."""
    rows = [
        Row(dataclasses.replace(row.prompt, model="wordy"), _WORDINESS * row.tokens)
        for row in rows[: _CALIBRATING_REQUESTS + _MOST_SCORED]
    ]
    taught, scored = rows[:_CALIBRATING_REQUESTS], rows[_CALIBRATING_REQUESTS:]
    async with replaying(model) as replay:
        for row in taught:
            replay.teach(row)
        estimates = [replay.estimate(row) for row in scored]
    tokens, raw = np.array([row.tokens for row in scored]), np.array([each.raw.p50 for each in estimates])
    p10, p50, p90, _ = np.array([each.answer for each in estimates]).T
    # The factor with the least absolute error is the median ratio, weighted by the forecasts.
    order = np.argsort(tokens / raw)
    best = (tokens / raw)[order][np.searchsorted(raw[order].cumsum(), raw.sum() / 2)]
    before, rescaled, after = (float(np.abs(each - tokens).mean()) for each in (raw, best * raw, p50))
    return before, rescaled, after, float(np.mean((p10 <= tokens) & (tokens <= p90)))


@main.command()
@click.argument("train_dir", type=_DIRECTORY)
@click.argument("test_dir", type=_DIRECTORY)
@click.argument("sources", nargs=-1, required=True)
@click.option("--priors", type=Path, required=True, help="Keeps the models trained without each source.")
def recovery(train_dir: Path, test_dir: Path, sources: tuple[str, ...], priors: Path) -> None:
    """From a model that never saw a source: replays 2,000 of its training rows, scores its test rows."""
    if missing := [source for source in sources if not (priors / source).exists()]:
        examples = read_examples(sorted(train_dir.glob("*.jsonl*")))
        for source in missing:
            train_without(source, examples).save(priors / source)
    bundled = load_predictor()
    table = _table(
        "left out", "calibrated", "learned", "trained on it", "of that tau", "of the gap", "promoted"
    )
    for source in sources:
        traffic, test = (
            shuffled(read_rows(train_dir, source))[:_LEARNING_REQUESTS],
            read_rows(test_dir, source),
        )
        start, calibrated, learned, promoted = asyncio.run(recovered_taus(priors / source, traffic, test))
        trained = kendall_tau((bundled.predict(row.prompt).mean, row.tokens) for row in test) or 0.0
        table.add_row(
            source,
            *(f"{tau:.3f}" for tau in (start, calibrated, learned, trained)),
            *(f"{share:.0%}" for share in (learned / trained, (learned - start) / (trained - start))),
            promoted,
        )
    Console(width=110).print(table)


async def recovered_taus(
    prior: Path, traffic: Sequence[Row], test: Sequence[Row]
) -> tuple[float, float, float, str]:
    """At the start, with calibration alone, and with retraining too; and how many models were promoted."""
    async with replaying(prior) as calibrating, replaying(prior) as learning:
        start, learner = learning.tau(test), learning.learner
        for row in traffic:
            calibrating.teach(row)
            learning.teach(row)
            if learner.retraining_is_due:
                await learner.retrain()
        promoted, others = learner.counts.promoted, learner.counts.rejected + learner.counts.failed
        return start, calibrating.tau(test), learning.tau(test), f"{promoted} of {promoted + others}"


@main.command()
@click.argument("test_dir", type=_DIRECTORY)
def cost(test_dir: Path) -> None:
    """The event loop's processor time for a request, and what a retraining on a full set costs."""
    rows = shuffled([row for name in REAL_PROMPT_FILES for row in read_rows(test_dir, name)])
    run(_cost(rows))


async def _cost(rows: Sequence[Row]) -> None:
    def report(name: str, work: Callable[[int], object]) -> None:
        def one_pass_us() -> float:
            started_s = time.process_time()
            for index in range(len(rows)):
                work(index)
            return (time.process_time() - started_s) / len(rows) * 1e6

        click.echo(f"{name:44}{statistics.median(one_pass_us() for _ in range(5)):7.1f} µs")

    async with replaying() as replay:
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
