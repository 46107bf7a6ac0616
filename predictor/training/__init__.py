"""Fits a bundle to examples. Imports XGBoost, SciPy and onnx, so serving never imports this package."""

from predictor.training.fit import STEPS, TrainingError, train

__all__ = ["STEPS", "TrainingError", "train"]
