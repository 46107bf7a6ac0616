"""What request options do to length, which no public data set records. These are assumed, not measured.

Each assumption is taught as data: real rows with the option switched on and the length changed to
suit. So the model has one mechanism, and a later stage fitted to real traffic can overrule it.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from predictor.features import COUNT_NAMES, STOP_AT_BLANK_LINE, STOP_AT_LINE
from predictor.training.arrays import Floats, Indices

_Effect = tuple[dict[str, float | Floats], Floats]  # the counts to set, and the new lengths

_MOST_TOKENS_IN_ONE_ANSWER = 2500  # models rarely write more, whatever they are asked for
_ANSWER_SHARE = 0.15  # of a thinking model's tokens


def _around(median: float | Floats, sigma: float, like: Floats, random: Generator) -> Floats:
    return median * random.lognormal(0, sigma, len(like))


def _obeyed(stated: Floats, tokens: Floats, random: Generator) -> Floats:
    """Models come close to a stated length, and one time in ten ignore it."""
    reachable = stated / np.hypot(1, stated / _MOST_TOKENS_IN_ONE_ANSWER)
    return np.where(random.random(len(tokens)) < 0.9, _around(reachable + 1, 0.3, tokens, random), tokens)


def _stated_length(tokens: Floats, random: Generator) -> _Effect:
    stated = np.exp(random.uniform(0, np.log(10_000), len(tokens)))
    bound = random.choice([-1.0, 0.0, 0.0, 1.0], len(tokens))
    return {"stated_tokens": stated, "stated_bound": bound}, _obeyed(stated * 1.2**bound, tokens, random)


def _system_brevity(tokens: Floats, random: Generator) -> _Effect:
    stated = np.exp(random.uniform(0, np.log(300), len(tokens)))
    return {"system_stated_tokens": stated}, np.minimum(tokens, _obeyed(stated, tokens, random))


def _thinking_budget(tokens: Floats, random: Generator) -> _Effect:
    """Only the thinking is cut, and the answer follows it."""
    budget = np.exp(random.uniform(np.log(32), np.log(32_000), len(tokens)))
    answer = _ANSWER_SHARE * tokens
    return {"thinking_budget": budget}, answer + np.minimum(tokens - answer, budget)


def _json_output(tokens: Floats, random: Generator) -> _Effect:
    return {"json_output": 1}, 10 + _around(0.45 * tokens, 0.6, tokens, random)


def _stop_at_line(tokens: Floats, random: Generator) -> _Effect:
    return {"stop": STOP_AT_LINE}, np.minimum(tokens, _around(25, 0.7, tokens, random))


def _stop_at_blank_line(tokens: Floats, random: Generator) -> _Effect:
    return {"stop": STOP_AT_BLANK_LINE}, np.minimum(tokens, _around(60, 0.7, tokens, random))


# Each with its rows, as a share of the real ones.
_ASSUMPTIONS: dict[Callable[[Floats, Generator], _Effect], float] = {
    _stated_length: 0.04,
    _system_brevity: 0.01,
    _thinking_budget: 0.01,
    _json_output: 0.01,
    _stop_at_line: 0.01,
    _stop_at_blank_line: 0.01,
}


def assume(
    inputs: Floats, tokens: Floats, weights: Floats, random: Generator
) -> tuple[Floats, Floats, Indices]:
    """Made-up inputs and lengths, and the real row that each was made from."""
    made = []
    thinks = inputs[:, COUNT_NAMES.index("thinking")] > 0
    for assumption, share in _ASSUMPTIONS.items():
        chances = weights * (thinks == (assumption is _thinking_budget))
        if not chances.any():
            continue
        rows = random.choice(len(tokens), round(share * len(tokens)), p=chances / chances.sum())
        options, new_tokens = assumption(tokens[rows], random)
        new_inputs = inputs[rows]
        for name, value in options.items():
            new_inputs[:, COUNT_NAMES.index(name)] = value
        made.append((new_inputs, new_tokens, rows))
    all_inputs, all_tokens, all_rows = map(np.concatenate, zip(*made, strict=True))
    return all_inputs, all_tokens, all_rows
