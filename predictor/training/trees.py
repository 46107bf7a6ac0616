"""The XGBoost half of a stage."""

from typing import Any

import numpy as np
import xgboost

from predictor.training.arrays import Floats, Indices
from predictor.training.stage import is_agent, sum_trees

_QUANTILES = (0.1, 0.5, 0.9)
_COMMON: dict[str, Any] = {"nthread": 1, "max_bin": 64, "seed": 0}
_SHIFT = {"max_depth": 8, "eta": 0.16, "min_child_weight": 3, "lambda": 20, "colsample_bynode": 0.3}
# Agents are few and unlike each other, so only a smooth forest carries over to a new one.
_AGENT_SHIFT = _SHIFT | {"max_depth": 6, "eta": 0.08, "min_child_weight": 6, "colsample_bynode": 0.2}
_MOST_SHIFT_TREES = 55  # each costs CPU on every request
_PATIENCE_TREES = 15
_FIGURE = {"max_depth": 4, "eta": 0.3, "min_child_weight": 60}
_FIGURE_TREES = 12
_OFFSET_PRIOR_WEIGHT = 30.0
_LARGEST_RATIO = 3.0  # one runaway generation must not move the mean of every request like it


def fit_shift(
    inputs: Floats, errors: Floats, weights: Floats, folds: Indices
) -> tuple[dict[bool, xgboost.Booster], Floats]:
    """A forest for agents and one for the rest, and each row's shift from trees that did not see it."""
    forests, held_out = {}, np.zeros(len(errors))
    for for_agents, parameters in ((False, _SHIFT), (True, _AGENT_SHIFT)):
        rows = is_agent(inputs) == for_agents
        if len(np.unique(folds[rows])) > 1:
            forests[for_agents], held_out[rows] = _fit_forest(
                _COMMON | parameters, inputs[rows], errors[rows], weights[rows], folds[rows]
            )
    return forests, held_out


def _fit_forest(
    parameters: dict[str, Any], inputs: Floats, errors: Floats, weights: Floats, folds: Indices
) -> tuple[xgboost.Booster, Floats]:
    """As many trees as help on held-out folds."""

    def matrix(rows: Any) -> xgboost.DMatrix:
        return _matrix(inputs[rows], errors[rows], weights[rows], 0.0)

    held_out = np.zeros(len(errors))
    tree_counts = []
    for fold in np.unique(folds):
        is_held = folds == fold
        trees = xgboost.train(
            parameters,
            matrix(~is_held),
            _MOST_SHIFT_TREES,
            evals=[(matrix(is_held), "held_out")],
            early_stopping_rounds=_PATIENCE_TREES,
            verbose_eval=False,
        )
        tree_counts.append(trees.best_iteration + 1)
        held_out[is_held] = sum_trees(trees[: tree_counts[-1]], inputs[is_held])
    return xgboost.train(parameters, matrix(slice(None)), int(np.median(tree_counts))), held_out


def fit_figures(
    inputs: Floats, errors: Floats, weights: Floats, has_prior: bool
) -> tuple[list[xgboost.Booster], Floats]:
    """Trees and an offset for each figure, from its column of held-out errors in log tokens."""
    # A few examples say little about the tails, so they move a prior's spread only part of the way.
    trust = weights.sum() / (weights.sum() + _OFFSET_PRIOR_WEIGHT * has_prior)
    # A tree that cannot split would only undo that caution.
    parameters = {**_COMMON, **_FIGURE} | (
        {"eta": 0} if weights.sum() < 2 * _FIGURE["min_child_weight"] else {}
    )
    forests, offsets = [], []

    def fit(objective: dict[str, Any], targets: Floats, offset: float) -> None:
        matrix = _matrix(inputs, targets, weights, offset)
        trees = xgboost.train(parameters | objective, matrix, _FIGURE_TREES)
        forests.append(trees)
        offsets.append(offset)

    for quantile, column in zip(_QUANTILES, errors.T, strict=False):
        offset = trust * _weighted_quantile(column, weights, quantile)
        fit({"objective": "reg:quantileerror", "quantile_alpha": quantile}, column, offset)
    # The gamma loss is least at the mean of the ratio itself, where a fit to its log would fall short.
    ratios = np.minimum(np.exp(errors[:, -1]), _LARGEST_RATIO)
    fit(
        {"objective": "reg:gamma", "max_delta_step": 1},
        ratios,
        trust * np.log(np.average(ratios, weights=weights)),
    )
    return forests, np.array(offsets)


def _matrix(inputs: Floats, targets: Floats, weights: Floats, start: float) -> xgboost.DMatrix:
    return xgboost.DMatrix(inputs, targets, weight=weights, base_margin=np.full(len(targets), start))


def _weighted_quantile(values: Floats, weights: Floats, quantile: float) -> float:
    order = np.argsort(values)
    below = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(quantile * weights.sum(), below, values[order]))
