from sidecar.config import Settings
from sidecar.forecasting.forecaster import Forecaster
from sidecar.forecasting.learning.learner import Learner
from tests.support.traffic import about, prompt, teach


class Running:
    def __init__(self, **settings):
        settings = Settings(**settings)
        self.forecaster = Forecaster(settings)
        self.learner = Learner(settings, self.forecaster)

    async def __aenter__(self):
        await self.learner.__aenter__()
        return self

    async def __aexit__(self, *_):
        await self.learner.close()

    @property
    def generation(self):
        return self.forecaster.serving.number

    def estimate(self, animal="zebra"):
        return self.forecaster.estimate(prompt(about(animal)), "127.0.0.1")

    def teach(self, pairs):
        teach(self.forecaster, self.learner, pairs)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
