"""Forecasts the length of an answer from its request."""

from pathlib import Path

from predictor.forecast import Forecast, Predictor
from predictor.manifest import BUNDLED_DIRECTORY, BundleError
from predictor.prompt import Prompt, Turn

__all__ = ["BundleError", "Forecast", "Predictor", "Prompt", "Turn", "load_predictor"]


def load_predictor(directory: Path | None = None) -> Predictor:
    """The model that `headway train` wrote to a directory, or the bundled one. Raises `BundleError`."""
    from predictor.bundle import Bundle  # NumPy and onnxruntime load here, not with the package

    return Bundle.load(directory or BUNDLED_DIRECTORY)
