import random

import pytest
from scipy import stats

from predictor import Forecast
from predictor.learning.accuracy import WINDOW_ANSWERS, LiveAccuracy, Ranking, kendall_tau


def around(tokens):
    return Forecast(tokens - 10, tokens, tokens + 10, tokens)


@pytest.mark.parametrize("values", [2, 7, 10**6])
def test_tau_is_scipys(values):
    chance = random.Random(values)
    pairs = [(first := chance.randrange(values), first + chance.randrange(values)) for _ in range(300)]
    assert kendall_tau(pairs) == pytest.approx(stats.kendalltau(*zip(*pairs, strict=True)).statistic)


@pytest.mark.parametrize("pairs", [[], [(1, 2)], [(1, 2), (1, 3)], [(1, 2), (3, 2)]])
def test_there_is_no_tau_without_variety(pairs):
    assert kendall_tau(pairs) is None


def test_it_scores_the_latest_answers_before_and_after_calibration():
    accuracy = LiveAccuracy()
    accuracy.add(around(1), around(1), 9999)
    assert accuracy.summary().ranking is Ranking.UNKNOWN
    for tokens in range(100, 100 + WINDOW_ANSWERS):
        accuracy.add(around(tokens - 50), around(tokens), tokens + (20 if tokens % 4 == 0 else 0))
    summary = accuracy.summary()
    assert summary._replace(tau=None) == (WINDOW_ANSWERS, Ranking.BETTER, None, 0.75, 55, 5)
    assert summary.tau > 0.95


@pytest.mark.parametrize(
    "forecast", [lambda tokens: 5, lambda tokens: -tokens, lambda tokens: tokens * 37 % 11]
)
def test_it_says_when_ranking_is_no_better_than_chance(forecast):
    accuracy = LiveAccuracy()
    for tokens in range(300):
        accuracy.add(around(5), around(forecast(tokens)), tokens)
    assert accuracy.summary().ranking is Ranking.CHANCE
