"""Sends the corpus's rows through the proxy's own forecaster and learner, without HTTP."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path

import click

from corpus import labels
from corpus.labels import Row
from corpus.train import read_sources, train_bundle
from predictor import load_predictor
from predictor.evaluation import without
from predictor.learning.observations import Ending
from predictor.scoring import Outcome
from sidecar.config import Settings
from sidecar.forecasting.forecaster import Forecaster
from sidecar.forecasting.learning.learner import Learner
from sidecar.record import Estimate

_read_sources = functools.cache(read_sources)


@dataclasses.dataclass
class Replay:
    forecaster: Forecaster
    learner: Learner

    def estimate(self, row: Row) -> Estimate:
        estimate = self.forecaster.estimate(row.prompt, "tenant")
        assert estimate is not None
        return estimate

    def forecast(self, rows: Iterable[Row]) -> list[Outcome]:
        """Learns nothing."""
        return [Outcome(self.estimate(row).answer, row.tokens) for row in rows]

    def teach(self, rows: Iterable[Row]) -> list[Outcome]:
        """Each is forecast before its answer is learned."""
        outcomes = []
        for row in rows:
            self.learner.learn(estimate := self.estimate(row), row.tokens, Ending.FINISHED)
            outcomes.append(Outcome(estimate.answer, row.tokens))
        return outcomes


@contextlib.asynccontextmanager
async def replaying(model: Path | None = None, *, retrains: bool = False) -> AsyncIterator[Replay]:
    """A new installation. The learner's timers are not started, so the caller says when time passes."""
    load_predictor(model)  # raises, where the forecaster would fall back to the bundled model
    with tempfile.TemporaryDirectory() as state_dir:
        settings = Settings(model=model, state_dir=Path(state_dir), keep_observations=retrains)
        forecaster = Forecaster(settings)
        learner = Learner(settings, forecaster)
        try:
            yield Replay(forecaster, learner)
        finally:
            await learner.close()


def unnamed_rows(directory: Path, source: str) -> Sequence[Row]:
    """As if one model that nobody has heard of gave all the answers, and no request gave an effort."""
    if not (rows := list(labels.read_rows(directory, source))):
        raise click.UsageError(f"{directory} has no rows of {source}")
    return [
        row._replace(prompt=dataclasses.replace(row.prompt, model="unknown", effort=None)) for row in rows
    ]


def model_without(source: str, lengths_dir: Path, models_dir: Path) -> Path:
    """Trains it as the bundled one is trained, unless it is there already."""
    if not (models_dir / source).exists():
        train_bundle(without(source, _read_sources(lengths_dir))).save(models_dir / source)
    return models_dir / source
