"""A stage: one correction to a forecast, in log tokens. A bundle is a chain of them that starts from zero.

    inputs  = counts, n-gram scores, the earlier median, the model's wordiness
    shift   = a line through the inputs + trees(inputs)
    figures = the earlier figures + shift + one small forest for each figure(inputs)

`export.py` writes the same arithmetic as ONNX, and every export is checked against `Stage.apply`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xgboost
from numpy.typing import NDArray

from predictor.bundle import stack_counts
from predictor.features import COUNT_NAMES, Features
from predictor.training.arrays import Floats
from predictor.training.ngrams import SCORES, score_ngrams

INPUT_NAMES = (*COUNT_NAMES, *SCORES, "wordiness", "earlier_median")
MEDIAN = 1  # its place among the four figures
UNKNOWN_WORDINESS = 0.0


@dataclass(frozen=True)
class Stage:
    ngram_table: NDArray[np.float16]
    wordiness: dict[str, float]
    slopes: Floats
    intercept: float
    shift_trees: xgboost.Booster
    figure_trees: Sequence[xgboost.Booster]
    figure_offsets: Floats

    def apply(self, rows: Sequence[Features], earlier: Floats) -> Floats:
        scores = score_ngrams(self.ngram_table, rows)
        wordiness = np.array([self.wordiness.get(row.model, UNKNOWN_WORDINESS) for row in rows])
        inputs = join_columns(stack_counts(rows), scores, wordiness, earlier[:, MEDIAN])
        shift = inputs @ self.slopes + self.intercept + sum_trees(self.shift_trees, inputs)
        spreads = join_columns(*(sum_trees(trees, inputs) for trees in self.figure_trees))
        figures: Floats = earlier + shift[:, None] + spreads + self.figure_offsets
        return figures


def join_columns(*columns: Floats) -> Floats:
    return np.column_stack(columns).astype(np.float32)


def sum_trees(trees: xgboost.Booster, inputs: Floats) -> Floats:
    """The sum of the leaves reached, without XGBoost's base score or link function."""
    return trees.predict(xgboost.DMatrix(inputs, base_margin=np.zeros(len(inputs))), output_margin=True)
