"""Fits one stage. Each step learns from the held-out output of the step before, never from its fit."""

from collections.abc import Callable, Sequence

import numpy as np

from predictor.bundle import FIGURES, LOG_OFFSET_TOKENS, Bundle
from predictor.example import Example
from predictor.features import COUNT_NAMES, Features
from predictor.lookups import INPUT_NAMES, UNKNOWN_WORDINESS, Lookup
from predictor.training.arrays import Floats, Indices
from predictor.training.assumptions import assume
from predictor.training.censoring import fill_in
from predictor.training.everyday import everyday_examples
from predictor.training.export import export
from predictor.training.ngrams import NgramRidge
from predictor.training.stage import MEDIAN, Stage, join_columns, stack_counts
from predictor.training.trees import fit_figures, fit_shift

STEPS = ("Indexing n-grams", "Weighing n-grams", "Growing trees", "Fitting quantiles", "Exporting")

_FEWEST_EXAMPLES = 10
_FOLDS = 5
_THINKING_INPUTS = [INPUT_NAMES.index("thinks"), INPUT_NAMES.index("effort")]
_LINE_INPUTS = [*_THINKING_INPUTS, *range(len(COUNT_NAMES), len(INPUT_NAMES) + 1)]
_LINE_PENALTY = 2.0
_WORDINESS_PRIOR_WEIGHT = 5.0
_HIDDEN_NAME_SHARE = 0.6
# Held-out folds cannot show how far off a new thinking model is. So p10 and p90 widen, in log tokens.
_THINKING_DOUBT = (-0.5, 0.0, 0.5, 0.0)
_CHECKED_ROWS = 2000


class TrainingError(Exception):
    """The examples cannot give a model. The message is one line."""


def train(
    examples: Sequence[Example],
    prior: Bundle | None = None,
    on_step: Callable[[str], object] = lambda step: None,
) -> Bundle:
    """A bundle that corrects `prior` where the examples disagree with it, or one fitted to them alone.

    With a prior a few hundred examples are enough, and the prior's own data is not needed. The result
    holds the prior's stages and one more, so retrain from the same prior, not from the last result.
    Deterministic, and on one thread. `on_step` is called as each of STEPS begins.
    """
    examples = [example for example in examples if example.weight > 0]
    finished = sum(not example.cut_short for example in examples)
    if finished < _FEWEST_EXAMPLES:
        raise TrainingError(
            f"training needs {_FEWEST_EXAMPLES} replies that ran to their end; got {finished}"
        )
    if prior is None:
        examples += everyday_examples()
    rows = [example.features for example in examples]
    earlier = prior.log_forecasts(rows) if prior else np.zeros((len(rows), FIGURES), np.float32)
    stage = _fit_stage(examples, earlier, prior is not None, on_step)

    on_step(STEPS[4])
    bundle = export(stage, prior)
    every = max(1, len(rows) // _CHECKED_ROWS)
    _check_export(bundle, stage, rows[::every], earlier[::every])
    return bundle


def _fit_stage(
    examples: Sequence[Example], earlier: Floats, has_prior: bool, on_step: Callable[[str], object]
) -> Stage:
    on_step(STEPS[0])
    random = np.random.default_rng(0)
    rows = [example.features for example in examples]
    observed = np.log(np.array([example.tokens for example in examples], float) + LOG_OFFSET_TOKENS)
    weights = np.array([example.weight for example in examples], float)
    cut_short = np.array([example.cut_short for example in examples])
    folds = _assign_folds(examples, random)
    ridge = NgramRidge(rows, weights, folds)

    on_step(STEPS[1])
    median = earlier[:, MEDIAN]
    lengths = fill_in(observed, cut_short, median, weights, random)
    # Thinking is taken out first, or the n-grams would learn which prompts happened to get it.
    counts = stack_counts(rows)
    given = np.column_stack((counts[:, _THINKING_INPUTS], median))
    effects = given * _line(given, lengths - median, weights)[0]
    explained, thinking = median + effects.sum(axis=1), effects[:, :-1].sum(axis=1)
    guesses = explained + ridge.fit((lengths - explained)[:, None])[1][:, 0]
    lengths = fill_in(observed, cut_short, guesses, weights, random)
    wordiness = _wordiness(rows, lengths - guesses, weights)
    row_wordiness = np.array([wordiness.get(row.model, UNKNOWN_WORDINESS) for row in rows])
    gaps = ridge.gaps(lengths) * np.sign(ridge.gaps(row_wordiness).round(6))
    table, scores = ridge.fit(
        _score_targets(lengths - explained - row_wordiness, lengths - thinking - row_wordiness, gaps)
    )

    on_step(STEPS[2])
    known = np.array([row.model in wordiness for row in rows], float)
    if not has_prior:  # most who use a general model serve one that it has never heard of
        known[random.random(len(rows)) < _HIDDEN_NAME_SHARE] = 0
    inputs = join_columns(counts, scores, known * row_wordiness, known, median)
    slopes = np.zeros(inputs.shape[1])
    slopes[_LINE_INPUTS], intercept = _line(inputs[:, _LINE_INPUTS], lengths - median, weights)
    hidden_wordiness = (1 - known) * row_wordiness  # it widens the quantiles, but the shift must not chase it
    if not has_prior:
        made_inputs, made_tokens, made_from = assume(
            inputs, np.exp(lengths) - LOG_OFFSET_TOKENS, weights, random
        )
        inputs = np.concatenate((inputs, made_inputs))
        hidden_wordiness = np.concatenate((hidden_wordiness, hidden_wordiness[made_from]))
        lengths = np.concatenate((lengths, np.log(made_tokens + LOG_OFFSET_TOKENS)))
        weights = np.concatenate((weights, np.full(len(made_from), weights.mean())))
        folds, earlier = (
            np.concatenate((folds, folds[made_from])),
            np.concatenate((earlier, earlier[made_from])),
        )
    on_line = earlier + (inputs @ slopes + intercept)[:, None]
    errors = lengths - hidden_wordiness - on_line[:, MEDIAN]
    shift_trees, held_out_shift = fit_shift(inputs, errors, weights, folds)

    on_step(STEPS[3])
    errors = (lengths - held_out_shift)[:, None] - on_line
    figure_trees, offsets = fit_figures(inputs, errors, weights, has_prior)
    figure_slopes = np.tile(slopes[:, None], FIGURES)
    if not has_prior:
        figure_slopes[_THINKING_INPUTS[0]] += _THINKING_DOUBT
    return Stage(Lookup(table, wordiness), figure_slopes, intercept, shift_trees, figure_trees, offsets)


def _assign_folds(examples: Sequence[Example], random: np.random.Generator) -> Indices:
    """By group; failing enough of those, by text; failing those, by row."""
    for keys in (
        [example.group or example.features.ngrams for example in examples],
        [example.features.ngrams for example in examples],
        range(len(examples)),
    ):
        numbers: dict[object, int] = {}
        members = [numbers.setdefault(key, len(numbers)) for key in keys]
        if len(numbers) >= 2 * _FOLDS:
            break
    return random.permutation(len(numbers))[members] % _FOLDS


def _score_targets(errors: Floats, lengths: Floats, model_gaps: Floats) -> Floats:
    """One column for each of SCORES.

    Words that mark a very short answer are not those of a very long one. The last column is how far
    the wordier models outwrite the terser on the same text, which can be nothing, or even reversed.
    """
    short, long = (np.log(tokens + LOG_OFFSET_TOKENS) for tokens in (150, 300))
    return np.column_stack((errors, np.minimum(lengths, short), np.maximum(lengths, long), model_gaps))


def _wordiness(rows: Sequence[Features], errors: Floats, weights: Floats) -> dict[str, float]:
    """How much longer each model's answers are than the text alone suggests."""
    names, name_of = np.unique([row.model for row in rows], return_inverse=True)
    errors = errors - np.average(errors, weights=weights)
    means = np.bincount(name_of, errors * weights) / (np.bincount(name_of, weights) + _WORDINESS_PRIOR_WEIGHT)
    return {name: mean for name, mean in zip(names.tolist(), means.tolist(), strict=True) if name}


def _line(inputs: Floats, targets: Floats, weights: Floats) -> tuple[Floats, float]:
    """The slopes and intercept of a ridge regression."""
    centre, level = np.average(inputs, axis=0, weights=weights), np.average(targets, weights=weights)
    weighted = (inputs - centre).T * weights
    penalty = _LINE_PENALTY * np.eye(inputs.shape[1])
    slopes = np.linalg.solve(weighted @ (inputs - centre) + penalty, weighted @ (targets - level))
    return slopes, float(level - centre @ slopes)


def _check_export(bundle: Bundle, stage: Stage, rows: Sequence[Features], earlier: Floats) -> None:
    gaps = np.abs(bundle.log_forecasts(rows) - stage.apply(rows, earlier)).max(axis=1)
    # Rounding can send a row that sits exactly on a split the other way, which moves it by one leaf.
    if not (np.quantile(gaps, 0.75) < 1e-3 and gaps.max() < 0.5):
        raise TrainingError(
            f"the ONNX export differs from its source by up to {gaps.max():.3g} in log tokens"
        )
