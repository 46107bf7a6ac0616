"""Serves a trained model: lookup tables, then one ONNX graph that gives the four figures of a forecast."""

import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from predictor.features import Features, extract_features
from predictor.forecast import Forecast
from predictor.lookups import JoinedLookups, Lookup, pack_lookups, unpack_lookups
from predictor.manifest import GRAPH, LOOKUPS, BundleError, read_files, write_files
from predictor.prompt import Prompt

# The graph's output is log(tokens + LOG_OFFSET_TOKENS). The offset keeps the difference between
# 2 and 6 tokens, which no queue notices, from weighing as much as that between 200 and 600.
LOG_OFFSET_TOKENS = 16.0
FIGURES = len(Forecast._fields)

_LEAST_LOG, _MOST_LOG = math.log(1 + LOG_OFFSET_TOKENS), math.log(1e6)


class Bundle:
    """A `Predictor`. The graph has one input for each stage's lookup. Safe to share between threads."""

    def __init__(self, graph: bytes, lookups: tuple[Lookup, ...]) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is first imported
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = False  # it would keep what the largest batch ever took
        options.log_severity_level = 4  # its failures are raised, and need not be printed too
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._input_names = [stage_input.name for stage_input in self._session.get_inputs()]
        widths = [stage_input.shape[1] for stage_input in self._session.get_inputs()]
        self._joined = JoinedLookups(lookups, widths)
        self.graph, self.lookups = graph, self._joined.stages

        # A single forecast runs in buffers that are bound once, which halves onnxruntime's overhead.
        self._buffers_lock = threading.Lock()
        inputs = [np.zeros((1, width), np.float32) for width in widths]
        self._input_bytes = [row.data.cast("B") for row in inputs]
        self._output = np.zeros(FIGURES, np.float32)
        self._binding = self._session.io_binding()
        for name, row in zip(self._input_names, inputs, strict=True):
            self._binding.bind_input(name, "cpu", 0, np.float32, row.shape, row.ctypes.data)
        output_name = self._session.get_outputs()[0].name
        self._binding.bind_output(output_name, "cpu", 0, np.float32, (1, FIGURES), self._output.ctypes.data)

    @classmethod
    def load(cls, directory: Path) -> "Bundle":
        """Raises `BundleError` unless the bundle is whole and gives a forecast."""
        files = read_files(directory)
        try:
            bundle = cls(files[GRAPH], unpack_lookups(files[LOOKUPS]))
            bundle.predict(Prompt())
        except Exception as error:  # onnxruntime's errors share no narrower base
            cause = " ".join(str(error).split())
            raise BundleError(f"cannot run the model in {directory}: {cause:.200}") from error
        return bundle

    def save(self, directory: Path) -> None:
        write_files(directory, {GRAPH: self.graph, LOOKUPS: pack_lookups(self.lookups)})

    def predict(self, prompt: Prompt) -> Forecast:
        return self.forecast(extract_features(prompt))

    def forecast(self, features: Features) -> Forecast:
        with self._buffers_lock:
            for stage, inputs in enumerate(self._joined.inputs(features)):
                self._input_bytes[stage][:] = inputs
            self._session.run_with_iobinding(self._binding)
            return _to_forecast(*self._output.tolist())

    def forecast_many(self, rows: Sequence[Features]) -> list[Forecast]:
        return [_to_forecast(*figures) for figures in self.log_forecasts(rows).tolist()]

    def log_forecasts(self, rows: Sequence[Features]) -> NDArray[np.float32]:
        """The graph's own output, a row for each request."""
        if not rows:
            return np.empty((0, FIGURES), np.float32)
        inputs = dict(zip(self._input_names, self._joined.inputs_of_many(rows), strict=True))
        figures: NDArray[np.float32] = self._session.run(None, inputs)[0]
        return figures


def _to_forecast(p10: float, p50: float, p90: float, mean: float) -> Forecast:
    # Fitted one by one, the figures can cross or leave the range. Both are rare, so test before mending.
    if not (_LEAST_LOG < p10 <= p50 <= p90 < _MOST_LOG and p10 <= mean < _MOST_LOG):
        p10, p50, p90 = sorted(min(max(figure, _LEAST_LOG), _MOST_LOG) for figure in (p10, p50, p90))
        mean = min(max(mean, p10), _MOST_LOG)
    exp, offset = math.exp, LOG_OFFSET_TOKENS
    return Forecast(exp(p10) - offset, exp(p50) - offset, exp(p90) - offset, exp(mean) - offset)
