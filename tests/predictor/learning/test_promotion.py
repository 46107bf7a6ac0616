import random

import pytest

from predictor import Forecast
from predictor.features import Features
from predictor.learning.kinds import Kind
from predictor.learning.observations import Ending, Observation
from predictor.learning.promotion import judge, split


def traffic(tenant, count, ending=Ending.FINISHED):
    chance, kind = random.Random(tenant), Kind("m", tenant, 0, 1, 2)
    return [
        Observation(at, kind, Features(b"", b"", "m"), None, round(chance.lognormvariate(5, 1)), ending)
        for at in range(count)
    ]


def guesses(observations, noise, factor=1):
    chance = random.Random(noise)
    medians = (factor * each.tokens * chance.lognormvariate(0, noise) for each in observations)
    return [Forecast(tokens / 2, tokens, tokens * 2, tokens) for tokens in medians]


def test_each_tenants_newest_are_held_out():
    older, newer = split([traffic("a", 100), traffic("b", 10)])
    assert [share[-1].at_ns for share in older] == [79, 7]
    assert [each.at_ns for each in newer] == [8, 9, *range(80, 100)]


@pytest.mark.parametrize(("noise", "promoted"), [(0.3, True), (0.6, False), (0.9, False)])
def test_only_a_better_model_is_promoted(noise, promoted):
    held_out = traffic("a", 200)
    assert judge(held_out, guesses(held_out, 0.6), guesses(held_out, noise))[0].promoted is promoted


@pytest.mark.parametrize("held_out", [traffic("a", 20), traffic("a", 200, Ending.HUNG_UP)])
def test_few_lengths_prove_nothing(held_out):
    verdict, _ = judge(held_out, guesses(held_out, 1), guesses(held_out, 0.1))
    assert not verdict.promoted and "too few" in verdict.reason


def test_a_gain_for_a_flood_does_not_excuse_harm_to_another_tenant():
    flood, quiet = traffic("flood", 1000), traffic("quiet", 40)
    incumbent, candidate = guesses(flood, 2) + guesses(quiet, 0.2), guesses(flood, 0.1) + guesses(quiet, 0.9)
    verdict, _ = judge(flood + quiet, incumbent, candidate)
    assert (verdict.promoted, verdict.reason) == (False, "it is clearly worse for one tenant")


def test_the_candidate_comes_with_a_calibration_of_its_own_errors():
    held_out = traffic("a", 200)
    _, calibration = judge(held_out, guesses(held_out, 1, factor=0.1), guesses(held_out, 0.1, factor=2))
    answer = calibration.apply(held_out[0].kind, Forecast(100, 200, 400, 200)).answer
    assert answer.p50 == pytest.approx(100, rel=0.1)
