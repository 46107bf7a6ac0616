"""Serves a trained model: one ONNX graph from features to the four figures of a forecast."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from predictor.features import COUNT_NAMES, Features, extract_features
from predictor.forecast import Forecast
from predictor.manifest import BundleError, read_graph, write_graph
from predictor.prompt import Prompt
from predictor.window import BUCKETS

# The graph's output is log(tokens + LOG_OFFSET_TOKENS). The offset keeps the difference between
# 2 and 6 tokens, which no queue notices, from weighing as much as that between 200 and 600.
LOG_OFFSET_TOKENS = 16.0
PADDING_BUCKET = BUCKETS  # weighs nothing; fills the short rows of a batch

_LARGEST_LOG = math.log(1e6)
_BATCH_ROWS = 256


class Bundle:
    """A `Predictor`. Immutable, and safe to share between threads."""

    def __init__(self, graph: bytes) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is first imported
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # its failures are raised, and need not be printed too
        self.graph = graph
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self.predict(Prompt())
        except Exception as error:  # onnxruntime's errors share no narrower base
            cause = " ".join(str(error).split())
            raise BundleError(f"onnxruntime cannot run the model: {cause:.200}") from error

    @classmethod
    def load(cls, directory: Path) -> "Bundle":
        return cls(read_graph(directory))

    def save(self, directory: Path) -> None:
        write_graph(directory, self.graph)

    def predict(self, prompt: Prompt) -> Forecast:
        return self.forecast(extract_features(prompt))

    def forecast(self, features: Features) -> Forecast:
        ngrams = np.frombuffer(features.ngrams, "<i4")[None]
        counts = np.frombuffer(features.counts, "<f4")[None]
        return _to_forecast(self._run(ngrams, counts, [features.model]).tolist()[0])

    def forecast_many(self, rows: Sequence[Features]) -> list[Forecast]:
        return [_to_forecast(figures) for figures in self.log_forecasts(rows).tolist()]

    def log_forecasts(self, rows: Sequence[Features]) -> NDArray[np.float32]:
        """The graph's own output, a row for each request."""
        figures = np.empty((len(rows), len(Forecast._fields)), np.float32)
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = rows[start : start + _BATCH_ROWS]
            models = [row.model for row in batch]
            figures[start : start + _BATCH_ROWS] = self._run(_pad_ngrams(batch), stack_counts(batch), models)
        return figures

    def _run(
        self, ngrams: NDArray[np.int32], counts: NDArray[np.float32], models: list[str]
    ) -> NDArray[np.float32]:
        inputs = {"ngrams": ngrams, "counts": counts, "model": np.array([models], object).T}
        figures: NDArray[np.float32] = self._session.run(None, inputs)[0]
        return figures


def stack_counts(rows: Sequence[Features]) -> NDArray[np.float32]:
    return np.frombuffer(b"".join(row.counts for row in rows), "<f4").reshape(-1, len(COUNT_NAMES))


def _pad_ngrams(rows: Sequence[Features]) -> NDArray[np.int32]:
    ngrams = [np.frombuffer(row.ngrams, "<i4") for row in rows]
    padded = np.full((len(rows), max(map(len, ngrams))), PADDING_BUCKET, np.int32)
    for row, buckets in zip(padded, ngrams, strict=True):
        row[: len(buckets)] = buckets
    return padded


def _to_forecast(log_figures: list[float]) -> Forecast:
    *quantiles, mean = [max(math.exp(min(x, _LARGEST_LOG)) - LOG_OFFSET_TOKENS, 1.0) for x in log_figures]
    p10, p50, p90 = sorted(quantiles)  # fitted one by one, they can cross
    return Forecast(p10, p50, p90, max(mean, p10))
