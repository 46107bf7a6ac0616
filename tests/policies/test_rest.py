import math

import pytest

from policies.estimates import rest
from policies.estimates.length import Length

THINKER = Length(1500, 5000, 9000, 5200)


@pytest.mark.parametrize("written", [0, 40, 100])
def test_a_later_start_shifts_the_whole_distribution(written):
    plain, shifted = Length(20, 200, 700, 300, limit=500), Length(20, 200, 700, 300, limit=1500, start=1000)
    assert shifted.remaining(1000 + written) == pytest.approx(plain.remaining(written))
    assert shifted.index(1000 + written) == pytest.approx(plain.index(written))
    assert (shifted.low, shifted.median, shifted.mean) == pytest.approx((1020, 1200, 1000 + plain.mean))
    assert shifted.remaining(900) == pytest.approx(100 + plain.remaining(0))


@pytest.mark.parametrize("fit", [rest.AFTER_THINKING, rest.IN_A_CALL])
def test_less_is_left_than_was_forecast_and_the_limit_holds(fit):
    revised = fit.length(THINKER, 2000)
    assert 0 < revised.remaining(2000) < THINKER.remaining(2000) / 2
    assert revised.mean == pytest.approx(2000 + revised.remaining(2000))
    assert revised.limit == math.inf
    assert fit.length(Length(1500, 5000, 9000, 5200, limit=2010), 2000).remaining(2000) <= 10


@pytest.mark.parametrize(
    "limit, room, left",
    [
        (3000, None, 2700),
        (3000, 100_000, 2700),
        (None, 4000, 3700),
        (90_000, 4000, 3700),
        (None, 200, 16_384),
    ],
)
def test_a_loop_runs_to_whichever_limit_comes_first(limit, room, left):
    forecast = Length(10, 20, 40, 25, limit)
    endless = rest.endless(forecast, 300, room)
    assert endless.remaining(300) == pytest.approx(left, rel=0.03)
    assert endless.limit == forecast.limit
