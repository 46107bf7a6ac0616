"""A running correction to one predictor's forecasts: model, then tenant, then options, then template.

Each level estimates the whole correction, and is believed over its parent in proportion to what it has
seen. So a level with history does not move when its parent does, and a model's correction is the average
of its tenants' with one vote each. That is what keeps one tenant's flood from the others.

The estimates are stochastic approximations, in log tokens, and take constant time and space.
"""

import random
from dataclasses import dataclass, field
from math import exp, log
from statistics import NormalDist
from typing import Any, NamedTuple, Self, TypeVar

from predictor.forecast import Forecast
from predictor.learning.kinds import Kind
from predictor.learning.observations import Ending

MOST_ACCOUNTS = 512  # pairs of a model and a tenant
MOST_CELLS = 128  # options and templates, in each account
FEWEST_REQUESTS_STORED = 20  # a key that stands for one person's one prompt is never written down

_MEMORY_REQUESTS = 200
_TENANT_DOUBT, _CELL_DOUBT = 4.0, 8.0  # the lengths at which a level counts as much as its parent
_HANG_UP_MEMORY_REQUESTS, _HANG_UP_DOUBT = 32, 1.0
_LEAN_RATE, _LEAN_OF_A_CHANGE, _LENGTHS_AFTER_A_CHANGE = 1 / 16, 0.7, 6
_TAIL_SHARE = 0.1
_TAIL_GAIN = 4.4  # one over how fast a normal's tail share changes with the log of its width
_NARROWEST_LOG, _LONGEST_LOG = 0.1, log(1e7)
_WIDEST_FACTOR_LOG = 3.0
_LARGEST_RATIO = 5.0  # one runaway generation must not move the mean of every request like it
_TELLING_BOUND_SHARE = 0.05  # a bound that nearly every answer would pass says nothing
_NORMAL = NormalDist()
_Z90 = _NORMAL.inv_cdf(1 - _TAIL_SHARE)

# The logs of four factors: on every figure, on the widths below and above the median, and on the mean alone.
_Correction = tuple[float, float, float, float]
_NO_CORRECTION = (0.0, 0.0, 0.0, 0.0)


class Calibrated(NamedTuple):
    answer: Forecast  # if nothing cuts it off
    held: Forecast  # until it ends or its client hangs up


@dataclass(slots=True)
class _Cell:
    shift: float
    below: float
    above: float
    mean: float
    lengths: int = 0
    lean: float = 0.0  # towards 1 if recent answers were all longer than expected, and -1 if shorter
    requests: int = 0
    hang_up_share: float = 0.0
    hang_up_tokens: float = 0.0
    used_at: int = 0

    def refine(self, parent: _Correction, doubt: float) -> _Correction:
        trust = self.lengths / (self.lengths + doubt)
        shift, below, above, mean = parent
        return (
            shift + trust * (self.shift - shift),
            below + trust * (self.below - below),
            above + trust * (self.above - above),
            mean + trust * (self.mean - mean),
        )

    def learn_length(self, error: float, widths_off: float, mean_ratio: float) -> None:
        """`error` is the raw median's. The others are measured from the median as finally corrected."""
        if self.lengths < _MEMORY_REQUESTS:
            self.lengths += 1
        count, miss = self.lengths, error - self.shift
        # The clip narrows, so this starts as a mean, which is quick, and ends near a median, which is right.
        clip = 3 * count**-0.5
        self.shift += 2 / (count + 1) * (clip if miss > clip else -clip if miss < -clip else miss)
        step = 1 / (count + 10)
        self.below = _widen(self.below, -widths_off, step)
        self.above = _widen(self.above, widths_off, step)
        ratio = mean_ratio * exp(-self.mean)
        self.mean += step * ((ratio if ratio < _LARGEST_RATIO else _LARGEST_RATIO) - 1)

        self.lean += _LEAN_RATE * ((miss > clip / 2) - (miss < -clip / 2) - self.lean)
        if abs(self.lean) > _LEAN_OF_A_CHANGE:
            self.lean, self.lengths = 0.0, min(count, _LENGTHS_AFTER_A_CHANGE)

    def learn_ending(self, tokens: float, hung_up: bool, now: int) -> None:
        self.used_at = now
        self.requests += 1
        if hung_up or self.hang_up_share:
            step = 1 / min(self.requests, _HANG_UP_MEMORY_REQUESTS)
            self.hang_up_share += step * (hung_up - self.hang_up_share)
            if hung_up:
                self.hang_up_tokens += step / self.hang_up_share * (tokens - self.hang_up_tokens)

    def figures(self) -> list[float]:
        return [
            *(self.shift, self.below, self.above, self.mean, self.lengths, self.lean),
            *(self.requests, self.hang_up_share, self.hang_up_tokens),
        ]


@dataclass(slots=True)
class _Account(_Cell):
    cells: dict[int, _Cell] = field(default_factory=dict)

    def shared_cells(self) -> list[Any]:
        cells = self.cells.items()
        return [[key, cell.figures()] for key, cell in cells if cell.requests >= FEWEST_REQUESTS_STORED]


class Calibration:
    def __init__(self) -> None:
        self._accounts: dict[tuple[str, str], _Account] = {}
        self._votes: dict[str, list[float]] = {}  # by model: the weighted corrections, then the weights
        self._rows: dict[tuple[str, str], list[Any]] = {}  # of the accounts unchanged since `to_rows`
        self._requests = 0
        self._random = random.Random(0)

    def apply(self, kind: Kind, raw: Forecast) -> Calibrated:
        correction, cells = self._look_up(kind)
        if correction == _NO_CORRECTION:
            return Calibrated(raw, _held(raw, cells))
        shift, below, above, mean_factor = correction
        centre, width_below, width_above = _shape(raw)
        centre += shift
        p10 = _tokens(centre - width_below * exp(below))
        p90 = _tokens(centre + width_above * exp(above))
        answer = Forecast(p10, _tokens(centre), p90, _tokens(log(raw.mean + 1) + shift + mean_factor))
        return Calibrated(answer, _held(answer, cells))

    def learn(self, kind: Kind, raw: Forecast, tokens: float, ending: Ending) -> None:
        correction, _ = self._look_up(kind)
        account, cells = self._open(kind, correction)
        self._rows.pop(kind[:2], None)
        self._requests += 1
        for cell in cells:
            cell.learn_ending(tokens, ending is Ending.HUNG_UP, self._requests)

        shift, below, above, _ = correction
        centre, width_below, width_above = _shape(raw)
        miss = log(tokens + 1) - centre - shift
        if ending is not Ending.FINISHED:
            drawn = self._draw_above(miss, width_below * exp(below), width_above * exp(above))
            if drawn is None:
                return
            miss = drawn
        widths_off = miss / (width_above if miss > 0 else width_below)
        mean_ratio = exp(min(centre + miss - log(raw.mean + 1), _LONGEST_LOG))
        self._vote(kind.model, account, -1)
        for cell in cells:
            cell.learn_length(miss + shift, widths_off, mean_ratio)
        self._vote(kind.model, account, 1)

    def to_rows(self) -> list[Any]:
        """Plain values for JSON. It runs on the event loop, so it redoes only the accounts that changed."""
        self._rows = {
            names: self._rows.get(names) or [*names, account.figures(), account.shared_cells()]
            for names, account in self._accounts.items()
        }
        return list(self._rows.values())

    @classmethod
    def from_rows(cls, rows: list[Any]) -> Self:
        calibration = cls()
        for model, tenant, figures, cells in rows:
            calibration._rows[model, tenant] = [model, tenant, figures, cells]
            account = calibration._accounts[model, tenant] = _Account(*figures)
            account.cells = {key: _Cell(*cell_figures) for key, cell_figures in cells}
        calibration._count_votes()
        return calibration

    def _look_up(self, kind: Kind) -> tuple[_Correction, list[_Cell]]:
        """The correction, and the cells below the tenant's that went into it."""
        correction: _Correction = _NO_CORRECTION
        if votes := self._votes.get(kind.model):
            shift, below, above, mean, weight = votes
            weight = max(weight, 1.0)
            correction = (shift / weight, below / weight, above / weight, mean / weight)
        account = self._accounts.get(kind[:2])
        if account is None:
            return correction, []
        correction = account.refine(correction, _TENANT_DOUBT)
        find = account.cells.get
        template, tail = find(kind.head), find(kind.tail)
        if tail and (not template or tail.requests > 2 * template.requests):
            template = tail
        cells = [cell for cell in (find(kind.options), template) if cell]
        for cell in cells:
            correction = cell.refine(correction, _CELL_DOUBT)
        return correction, cells

    def _open(self, kind: Kind, start: _Correction) -> tuple[_Account, list[_Cell]]:
        """The account, and all the cells that a request teaches, the account included."""
        account = self._accounts.get(kind[:2])
        if account is None:
            if len(self._accounts) >= MOST_ACCOUNTS:
                self._accounts = _better_half(self._accounts, self._requests)
                self._count_votes()
            account = self._accounts[kind[:2]] = _Account(*start)
        keys = kind[2:]
        if len(account.cells) + len(keys) > MOST_CELLS:
            account.cells = _better_half(account.cells, self._requests)
        cells = account.cells
        return account, [account, *[cells.get(key) or cells.setdefault(key, _Cell(*start)) for key in keys]]

    def _vote(self, model: str, account: _Account, sign: int) -> None:
        weight = sign * account.lengths / (account.lengths + _TENANT_DOUBT)
        shift, below, above, mean, weights = self._votes.get(model) or (*_NO_CORRECTION, 0.0)
        self._votes[model] = [
            shift + weight * account.shift,
            below + weight * account.below,
            above + weight * account.above,
            mean + weight * account.mean,
            weights + weight,
        ]

    def _count_votes(self) -> None:
        self._votes = {}
        for (model, _), account in self._accounts.items():
            self._vote(model, account, 1)

    def _draw_above(self, bound: float, width_below: float, width_above: float) -> float | None:
        """How long a cut-off answer might have been. Its expected length would narrow the quantiles."""
        passed = _NORMAL.cdf(_Z90 * bound / (width_above if bound > 0 else width_below))
        if passed < _TELLING_BOUND_SHARE:
            return None
        z = _NORMAL.inv_cdf(min(self._random.uniform(passed, 1), 0.999))
        return max(bound, z / _Z90 * (width_above if z > 0 else width_below))


def _shape(raw: Forecast) -> tuple[float, float, float]:
    """In log tokens: the median, and the widths from it to p10 and to p90."""
    centre = log(raw.p50 + 1)
    below, above = centre - log(raw.p10 + 1), log(raw.p90 + 1) - centre
    return centre, max(below, _NARROWEST_LOG), max(above, _NARROWEST_LOG)


def _tokens(log_tokens: float) -> float:
    return exp(log_tokens if log_tokens < _LONGEST_LOG else _LONGEST_LOG) - 1 if log_tokens > 0 else 0.0


def _widen(factor_log: float, widths_off: float, step: float) -> float:
    """Settles where _TAIL_SHARE of answers fall outside."""
    moved = factor_log + _TAIL_GAIN * step * ((widths_off > exp(factor_log)) - _TAIL_SHARE)
    return moved if -_WIDEST_FACTOR_LOG < moved < _WIDEST_FACTOR_LOG else factor_log


def _held(answer: Forecast, cells: list[_Cell]) -> Forecast:
    """Hanging up is a habit of one program, so nothing is inherited from the tenant or the model."""
    share = weighted_tokens = 0.0
    for cell in cells:
        trust = cell.requests / (cell.requests + _HANG_UP_DOUBT)
        share += trust * (cell.hang_up_share - share)
        weighted_tokens += trust * (cell.hang_up_share * cell.hang_up_tokens - weighted_tokens)
    if share < _TAIL_SHARE:
        return answer
    tokens = weighted_tokens / share
    p10, p50, p90, mean = answer
    return Forecast(
        min(p10, tokens),
        min(p50, tokens) if share >= 0.5 else p50,
        min(p90, tokens) if share >= 1 - _TAIL_SHARE else p90,
        mean + share * (min(mean, tokens) - mean),
    )


Key = TypeVar("Key")
AnyCell = TypeVar("AnyCell", bound=_Cell)


def _better_half(cells: dict[Key, AnyCell], now: int) -> dict[Key, AnyCell]:
    """Use counts for more than age, so that a flood of names seen once evicts only its own."""

    def worth(entry: tuple[Key, AnyCell]) -> float:
        idle: float = (1 + now - entry[1].used_at) ** 0.25
        return min(entry[1].requests, _MEMORY_REQUESTS) / idle

    return dict(sorted(cells.items(), key=worth)[len(cells) // 2 :])
