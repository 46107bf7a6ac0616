"""Decides whether a retrained model replaces the one that serves, on newer traffic than it was trained on."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from predictor.forecast import Forecast
from predictor.learning.accuracy import kendall_tau
from predictor.learning.calibration import Calibration
from predictor.learning.observations import Ending, Observation

_HELD_OUT_SHARE = 0.2
_FEWEST_SCORED = 30
_FULL_VOTE_ANSWERS = 50  # a tenant with more has no more say
_FEWEST_FOR_A_VETO = 10
_TOLERATED_HARM = 0.1  # of a tenant's loss
_TOLERATED_TAU_FALL = 0.02
_LOSS_OFFSET_TOKENS = 16.0  # no queue notices the difference between 2 tokens and 6
_QUANTILES = (0.1, 0.5, 0.9)


class Verdict(NamedTuple):
    promoted: bool
    reason: str
    scored: int = 0  # held-out answers
    incumbent_tau: float | None = None
    candidate_tau: float | None = None


def split(shares: Sequence[Sequence[Observation]]) -> tuple[list[Sequence[Observation]], list[Observation]]:
    """Each tenant's older observations, to train on; and all their newest, in order of time, to judge by."""
    cuts = [(share, len(share) - round(_HELD_OUT_SHARE * len(share))) for share in shares]
    newer = sorted((each for share, cut in cuts for each in share[cut:]), key=lambda each: each.at_ns)
    return [share[:cut] for share, cut in cuts], newer


def judge(
    held_out: Sequence[Observation], incumbent: Sequence[Forecast], candidate: Sequence[Forecast]
) -> tuple[Verdict, Calibration]:
    """Also gives the candidate's calibration, which the held-out traffic has taught.

    Both models are scored as they would serve: calibrated as they go, and cut off at the token limit.
    """
    scored = [each for each in held_out if each.ending is not Ending.HUNG_UP]
    (old, _), (new, calibration) = _replay(held_out, incumbent), _replay(held_out, candidate)
    old_tau, new_tau = _tau(scored, old), _tau(scored, new)
    losses: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for each, before, after in zip(scored, old, new, strict=True):
        losses[each.kind.tenant].append((_loss(before, each.tokens), _loss(after, each.tokens)))

    if len(scored) < _FEWEST_SCORED:
        objection = "too few newer answers ran to their end"
    elif not _wins(list(losses.values())):
        objection = "it is not clearly more accurate"
    elif any(map(_is_harmed, losses.values())):
        objection = "it is clearly worse for one tenant"
    elif (new_tau or 0) < (old_tau or 0) - _TOLERATED_TAU_FALL:
        objection = "it ranks worse"
    else:
        objection = ""
    reason = objection or "it is more accurate on newer traffic"
    return Verdict(not objection, reason, len(scored), old_tau, new_tau), calibration


def _replay(
    held_out: Sequence[Observation], forecasts: Sequence[Forecast]
) -> tuple[list[Forecast], Calibration]:
    calibration, served = Calibration(), []
    for each, raw in zip(held_out, forecasts, strict=True):
        if each.ending is not Ending.HUNG_UP:
            limit = each.tokens if each.ending is Ending.CAPPED else each.token_limit
            served.append(calibration.apply(each.kind, raw, each.features.ngrams).answer.capped(limit))
        calibration.learn(each.kind, raw, each.tokens, each.ending, each.features.ngrams)
    return served, calibration


def _tau(scored: Sequence[Observation], forecasts: Sequence[Forecast]) -> float | None:
    return kendall_tau((forecast.mean, each.tokens) for forecast, each in zip(forecasts, scored, strict=True))


def _loss(forecast: Forecast, tokens: float) -> float:
    """The pinball loss, which only the true quantiles minimise."""
    misses = (math.log((tokens + _LOSS_OFFSET_TOKENS) / (each + _LOSS_OFFSET_TOKENS)) for each in forecast)
    return sum(miss * (quantile - (miss < 0)) for quantile, miss in zip(_QUANTILES, misses, strict=False))


def _wins(tenants: Sequence[Sequence[tuple[float, float]]]) -> bool:
    """By more than one standard error."""
    gains = [(old - new) * min(1, _FULL_VOTE_ANSWERS / len(each)) for each in tenants for old, new in each]
    return statistics.fmean(gains) > _standard_error(gains)


def _is_harmed(losses: Sequence[tuple[float, float]]) -> bool:
    if len(losses) < _FEWEST_FOR_A_VETO:
        return False
    harms = [new - old * (1 + _TOLERATED_HARM) for old, new in losses]
    return statistics.fmean(harms) > 2 * _standard_error(harms)


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))
