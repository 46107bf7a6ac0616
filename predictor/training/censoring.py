"""A reply that was cancelled or capped is only a lower bound. This fills in how long it would have been."""

import numpy as np
from numpy.random import Generator
from scipy import optimize, special, stats

from predictor.training.arrays import Flags, Floats

_TYPICAL_LOG_SIGMA = np.log(0.6)


def fill_in(lengths: Floats, cut_short: Flags, guesses: Floats, weights: Floats, random: Generator) -> Floats:
    """Log lengths, with each bound replaced by a draw from above it.

    The draws come from a Tobit regression on `guesses`, which must not have seen these rows. An
    expected value in place of a draw would make the fitted quantiles too narrow.
    """
    if not cut_short.any():
        return lengths
    guesses = guesses - guesses.mean()

    def misfit(parameters: Floats) -> float:
        level, slope, log_sigma = parameters
        z = (lengths - level - slope * guesses) / np.exp(log_sigma)
        losses = np.where(cut_short, -special.log_ndtr(-z), z**2 / 2 + log_sigma)
        return float(weights @ losses + (slope - 1) ** 2 + (log_sigma - _TYPICAL_LOG_SIGMA) ** 2)

    start = np.array([lengths.mean(), 1, _TYPICAL_LOG_SIGMA])
    level, slope, log_sigma = optimize.minimize(misfit, start, method="Nelder-Mead").x
    centres, sigma = level + slope * guesses[cut_short], np.exp(log_sigma)
    filled = lengths.copy()
    filled[cut_short] = stats.truncnorm.rvs(
        (lengths[cut_short] - centres) / sigma, np.inf, centres, sigma, random_state=random
    )
    return filled
