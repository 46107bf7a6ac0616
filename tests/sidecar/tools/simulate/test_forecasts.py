import random

import pytest
from scipy.stats import kendalltau

from sidecar.tools.simulate.forecasts import KENDALL_TAU, drawn_forecasts


def test_drawn_forecasts_rank_as_the_predictor_does_and_are_calibrated():
    rng = random.Random(0)
    tokens = [round(rng.lognormvariate(5, 1)) for _ in range(8000)]
    lengths = drawn_forecasts(tokens, seed=0)
    means = [length.mean for length in lengths]
    assert kendalltau(means, tokens).statistic == pytest.approx(KENDALL_TAU, abs=0.02)
    assert sum(means) == pytest.approx(sum(tokens), rel=0.05)
    under_p10 = sum(each < length.low for each, length in zip(tokens, lengths, strict=True))
    assert under_p10 == pytest.approx(800, rel=0.15)


@pytest.mark.parametrize("tokens", [[7], [0, 0], [7, 7, 7]])
def test_equal_answers_are_forecast_exactly(tokens):
    assert [length.mean for length in drawn_forecasts(tokens, seed=0)] == tokens
