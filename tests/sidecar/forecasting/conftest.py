import asyncio
import contextlib
import shutil
import sqlite3

import pytest

from sidecar.config import Settings
from sidecar.forecasting.forecaster import Forecaster
from sidecar.forecasting.learning.learner import Learner
from sidecar.forecasting.learning.store import DATABASE
from tests.support.traffic import requests, teach


@pytest.fixture(scope="session")
def learned_once(tmp_path_factory):
    settings = Settings(state_dir=tmp_path_factory.mktemp("learned") / "headway", keep_observations=True)

    async def learn():
        forecaster = Forecaster(settings)
        async with Learner(settings, forecaster) as learner:
            teach(forecaster, learner, requests(300))
            await learner.retrain()
            assert learner.last_verdict.promoted, learner.last_verdict

    asyncio.run(learn())
    with contextlib.closing(sqlite3.connect(settings.state_dir / DATABASE, isolation_level=None)) as database:
        database.execute("DELETE FROM observations")  # or each test would begin with a retraining
    return settings.state_dir


@pytest.fixture
def learned(learned_once, state_dir):
    """The default state directory, after 300 answers and one promotion."""
    return shutil.copytree(learned_once, state_dir)
