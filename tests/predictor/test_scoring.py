import pytest

from predictor import Forecast
from predictor.scoring import Outcome, score


def outcomes(*pairs):
    return [Outcome(Forecast(guess / 2, guess, guess * 2, guess), tokens) for guess, tokens in pairs]


def test_scores_match_a_worked_example():
    scores = score(outcomes((100, 100), (500, 150), (400, 800), (900, 950)))
    assert scores == pytest.approx((4, 4 / 6, 4 / 6, 3 / 4, 3 / 4, 200, 0.95))


def test_a_score_that_cannot_be_had_is_none():
    scores = score(outcomes((10, 0), (10, 0)))
    assert (scores.tau, scores.short_long_pairs, scores.mean_ratio) == (None, None, None)
