import math

import pytest

from policies.estimates.length import Length


def test_the_quantiles_are_the_forecasts():
    length = Length(20, 200, 700, 300)
    assert [length.survival(tokens) for tokens in (20, 200, 700)] == pytest.approx([0.9, 0.5, 0.1])
    assert length.survival(2000) > 0


@pytest.mark.parametrize("produced", [0, 50, 200, 450])
def test_remaining_is_the_area_under_the_survival_curve(produced):
    length = Length(20, 200, 700, 300, limit=500)
    area = sum(length.survival(tokens + 0.5) for tokens in range(produced, 500))
    assert length.remaining(produced) == pytest.approx(area / length.survival(produced), rel=1e-3)


def test_the_limit_cuts_the_mean():
    assert Length(500, 900, 2000, 1100, limit=8).mean == pytest.approx(8)
    assert Length(20, 200, 700, 300, limit=8).median == 8


@pytest.mark.parametrize("produced", [0, 5, 10**6])
def test_a_wrong_or_degenerate_forecast_still_gives_a_remainder(produced):
    assert 0 < Length(0, 0, 0, 0).remaining(produced) < math.inf
