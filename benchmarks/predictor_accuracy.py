"""The model card's scores: the bundled model, and models that never saw a source, cold and as they learn.

    python -m benchmarks.predictor_accuracy DATA_DIR --models DIR [SOURCE...]

Only rows of DATA_DIR/test are scored. Rows of DATA_DIR/lengths go first where answers must come before them.
"""

import asyncio
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.replay import model_without, replaying, unnamed_rows
from corpus.labels import AGENTS, REAL_PROMPTS, THINKING, sources_in
from predictor.scoring import Outcome, score

_FEW_ANSWERS, _EARLY_ANSWERS, _SETTLED_ANSWERS, _LATE_ANSWERS = 30, 50, 250, 500


class Runs(NamedTuple):
    """All but the first are of a model that never saw the source."""

    bundled: list[Outcome]
    cold: list[Outcome]
    after_few: list[Outcome]
    early: list[Outcome]
    late: list[Outcome]  # of the first test rows, which are learned as they come
    frozen: list[Outcome]  # after as many answers to other prompts


async def run(data_dir: Path, models_dir: Path, source: str) -> Runs:
    earlier, test = (unnamed_rows(data_dir / part, source) for part in ("lengths", "test"))
    model = model_without(source, data_dir / "lengths", models_dir)
    async with replaying() as replay:
        bundled = replay.forecast(test)
    async with replaying(model) as replay:
        cold = replay.forecast(test)
        replay.teach(earlier[:_FEW_ANSWERS])
        after_few = replay.forecast(test)
        replay.teach(earlier[_FEW_ANSWERS:_LATE_ANSWERS])
        frozen = replay.forecast(test)
    async with replaying(model) as replay:
        replay.teach(earlier[:_EARLY_ANSWERS])
        early = replay.teach(test[: _SETTLED_ANSWERS - _EARLY_ANSWERS])
    async with replaying(model) as replay:
        scored = test[: _LATE_ANSWERS - _SETTLED_ANSWERS]
        replay.teach(earlier[: _LATE_ANSWERS - len(scored)])
        late = replay.teach(scored)
    return Runs(bundled, cold, after_few, early, late, frozen)


def _tau(outcomes: Sequence[Outcome]) -> float:
    return score(outcomes).tau or 0.0


def _covered(outcomes: Sequence[Outcome]) -> str:
    return f"{score(outcomes).coverage:.0%}"


def _ratio(outcomes: Sequence[Outcome]) -> str:
    return f"{statistics.median(each.forecast.p50 / max(each.tokens, 1) for each in outcomes):.2f}"


def _print_row(*cells: object) -> None:
    click.echo("| " + " | ".join(map(str, cells)) + " |")


@click.command(help=__doc__)
@click.argument("data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("sources", nargs=-1)
@click.option("--models", type=Path, required=True, help="Keeps the models trained without each source.")
def main(data_dir: Path, sources: tuple[str, ...], models: Path) -> None:
    _print_row("Source", "Rows", "Tau", "Left out", "Covered, cold", "Answers 50 to 250", "By 500", "Frozen")
    runs = {}
    for source in sources or sources_in(data_dir / "test"):
        runs[source] = each = asyncio.run(run(data_dir, models, source))
        _print_row(
            *(source, f"{len(each.cold):,}", f"{_tau(each.bundled):.3f}", f"{_tau(each.cold):.3f}"),
            *(_covered(each.cold), _covered(each.early)),
            f"{_tau(each.late):.2f} of {_tau(each.bundled[: len(each.late)]):.2f}",
            f"{_tau(each.frozen):.2f}",
        )
    if runs.keys() >= {*AGENTS}:
        means = (statistics.fmean(_tau(runs[name][at]) for name in AGENTS) for at in (0, 1))
        _print_row("Agents, the mean of four", "", *(f"{tau:.3f}" for tau in means))
    for name, pool in (("Real prompts, five pooled", REAL_PROMPTS), ("All, pooled", tuple(runs))):
        if runs.keys() >= {*pool}:
            bundled, cold = ([each for source in pool for each in runs[source][at]] for at in (0, 1))
            _print_row(name, f"{len(cold):,}", f"{_tau(bundled):.3f}", f"{_tau(cold):.3f}", _covered(cold))

    click.echo()
    _print_row("Thinking, left out", "Covered, cold", "Forecast over actual", "After 30 answers", "The same")
    for source in filter(runs.__contains__, THINKING):
        _, cold, after_few, *_ = runs[source]
        _print_row(source, _covered(cold), _ratio(cold), _covered(after_few), _ratio(after_few))


if __name__ == "__main__":
    main()
