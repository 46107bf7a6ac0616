"""`version_1` was written by the first release: a small model, and what a proxy had learned on top of it."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from predictor import Prompt, Turn, load_predictor
from predictor.bundle import Bundle
from predictor.features import extract_features
from predictor.learning.migration import EARLIER_BUNDLED_MODELS
from sidecar.forecasting.learning.store import DATABASE
from tests.sidecar.forecasting.running import Running
from tests.support.traffic import about, prompt, requests

FILES = Path(__file__).parent / "version_1"
FORECASTS = json.loads((FILES / "forecasts.json").read_text())


@pytest.fixture
def stored(state_dir):
    return shutil.copytree(FILES / "state", state_dir)


def assert_forecasts_as_it_did(running):
    """Or nearer to the answers that it saw."""
    for (system, (_, then, *_)), truth in zip(FORECASTS["templates"].items(), (8, 1500), strict=True):
        asked = Prompt([Turn("system", system), Turn("user", "Go on.")], "m")
        assert abs(running.forecaster.estimate(asked, "127.0.0.1").answer.p50 - truth) <= abs(then - truth)


def test_its_bundle_gives_the_same_forecasts():
    bundle, asked = Bundle.load(FILES / "bundle"), prompt(about("zebra"))
    for forecast in (bundle.predict(asked), *bundle.forecast_many([extract_features(asked)] * 2)):
        assert forecast == pytest.approx(FORECASTS["prior"], rel=1e-4)


async def test_its_state_opens_whole_and_survives_being_saved(stored):
    for sees_the_templates in (False, True, True):
        async with Running(model=FILES / "bundle", keep_observations=True) as running:
            learner = running.learner
            assert (running.generation, learner.counts.answers, len(learner.observations)) == (1, 250, 250)
            assert running.estimate().raw == pytest.approx(FORECASTS["learned"], rel=1e-4)
            if sees_the_templates:
                assert_forecasts_as_it_did(running)


@pytest.mark.slow
async def test_its_observations_and_its_bundle_can_be_retrained_on(stored):
    async with Running(model=FILES / "bundle", keep_observations=True) as running:
        running.teach(requests(50))
        await running.learner.retrain()
        assert running.learner.last_verdict.scored == 60


async def test_what_was_learned_from_its_bundled_model_goes_on_with_todays(stored):
    with contextlib.closing(sqlite3.connect(stored / DATABASE, isolation_level=None)) as database:
        database.execute("UPDATE lineages SET prior = ?", EARLIER_BUNDLED_MODELS[-1:])
    for _ in range(2):
        async with Running() as running:
            assert (running.generation, running.learner.counts.answers) == (1, 250)
            assert_forecasts_as_it_did(running)
    async with Running() as running:
        await running.learner.roll_back()
        assert running.estimate().raw == load_predictor().predict(prompt(about("zebra")))
    assert not list((stored / "models").iterdir())


@pytest.mark.parametrize("opted_in", [False, True])
async def test_an_operator_who_has_not_opted_in_is_told_of_the_learned_model(stored, caplog, opted_in):
    async with Running(model=FILES / "bundle", keep_observations=opted_in):
        assert ("reveal words of past prompts" in caplog.text) is not opted_in
