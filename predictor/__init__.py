"""Forecasts the length of an answer from its request."""

from predictor.forecast import Forecast, Predictor
from predictor.prompt import Prompt, Turn

__all__ = ["Forecast", "Predictor", "Prompt", "Turn"]
