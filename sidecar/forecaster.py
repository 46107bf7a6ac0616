"""Asks the predictor, and survives it: a broken one costs scheduling quality, never a request."""

import logging
import math
from dataclasses import dataclass

from policies.length import Length
from predictor import BundleError, Predictor, Prompt, load_predictor
from sidecar.config import ConfigError, Settings
from sidecar.config.plugins import import_class

log = logging.getLogger("headway")


@dataclass(slots=True)
class Estimate:
    """What was expected of one answer."""

    length: Length


class Forecaster:
    def __init__(self, settings: Settings) -> None:
        self.failures = 0
        self._predictor = _custom(settings.predictor) if settings.predictor else _bundled(settings)

    def estimate(self, prompt: Prompt, tenant: str) -> Estimate | None:
        if self._predictor is None:
            return None
        try:
            forecast = self._predictor.predict(prompt)
            if not all(0 <= tokens < math.inf for tokens in forecast):
                raise ValueError("a forecast must be finite and not negative")
            return Estimate(Length(*forecast, limit=prompt.token_limit))
        except Exception as error:
            if not self.failures:  # the exception's text could quote the prompt
                log.error(f"the predictor raised {type(error).__name__}; such requests get a default size")
            self.failures += 1
            return None


def _custom(name: str) -> Predictor:
    found = import_class("predictor", name)
    if not callable(getattr(found, "predict", None)):
        raise ConfigError(f"predictor: {name!r} has no predict() method")
    try:
        predictor: Predictor = found()
    except Exception as error:
        raise ConfigError(f"predictor: {name!r} failed to start: {error}") from None
    return predictor


def _bundled(settings: Settings) -> Predictor | None:
    if settings.model and not settings.model.is_dir():
        raise ConfigError(f"model: {settings.model} is not a directory")
    for directory in (settings.model, None) if settings.model else (None,):
        try:
            return load_predictor(directory)
        except (BundleError, ImportError) as error:
            instead = "the bundled model" if directory else "a default size for every request"
            log.error(f"cannot load the predictor, so using {instead}: {error}")
    return None
