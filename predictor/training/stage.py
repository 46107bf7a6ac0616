"""A stage: one correction to a forecast, in log tokens. A bundle is a chain of them that starts from zero.

    inputs  = counts, n-gram scores, the model's wordiness, the earlier median
    shift   = a line through the inputs + trees(inputs), of a forest for agents or one for the rest
    figures = the earlier figures + shift + one small forest for each figure(inputs)

`export.py` writes the same arithmetic as ONNX, and every export is checked against `Stage.apply`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xgboost

from predictor.features import COUNT_NAMES, Features
from predictor.lookups import UNKNOWN_WORDINESS, Lookup
from predictor.training.arrays import Flags, Floats
from predictor.training.ngrams import score_ngrams

MEDIAN = 1  # its place among the four figures
AGENT_INPUT = COUNT_NAMES.index("action_share")  # above zero once a conversation has used a tool


@dataclass(frozen=True)
class Stage:
    lookup: Lookup
    slopes: Floats  # a column for each figure
    intercept: float
    shift_trees: Mapping[bool, xgboost.Booster]  # by whether they are for agents
    figure_trees: Sequence[xgboost.Booster]
    figure_offsets: Floats

    def apply(self, rows: Sequence[Features], earlier: Floats) -> Floats:
        scores = score_ngrams(self.lookup.ngrams, rows)
        wordiness = np.array([self.lookup.wordiness.get(row.model, UNKNOWN_WORDINESS) for row in rows])
        known = np.array([row.model in self.lookup.wordiness for row in rows], float)
        inputs = join_columns(stack_counts(rows), scores, wordiness, known, earlier[:, MEDIAN])
        shift = np.full(len(inputs), self.intercept)
        for for_agents, trees in self.shift_trees.items():
            shift += sum_trees(trees, inputs) * (is_agent(inputs) == for_agents)
        spreads = join_columns(*(sum_trees(trees, inputs) for trees in self.figure_trees))
        figures: Floats = earlier + inputs @ self.slopes + shift[:, None] + spreads + self.figure_offsets
        return figures


def is_agent(inputs: Floats) -> Flags:
    return inputs[:, AGENT_INPUT] > 0


def stack_counts(rows: Sequence[Features]) -> Floats:
    return np.frombuffer(b"".join(row.counts for row in rows), "<f4").reshape(-1, len(COUNT_NAMES))


def join_columns(*columns: Floats) -> Floats:
    return np.column_stack(columns).astype(np.float32)


def sum_trees(trees: xgboost.Booster, inputs: Floats) -> Floats:
    """The sum of the leaves reached, without XGBoost's base score or link function."""
    return trees.predict(xgboost.DMatrix(inputs, base_margin=np.zeros(len(inputs))), output_margin=True)
