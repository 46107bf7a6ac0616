"""A running correction to one predictor's forecasts, by model, tenant, options, application and run.

Each level estimates the whole correction, and is believed over its parent in proportion to what it has
seen. So a level with history does not move when its parent does, and a model's correction is the average
of its tenants' with one vote each. That is what keeps one tenant's flood from the others. What the levels
miss is put down to the request's words.

Runs and words tell of the prompts' text, so they are in no row.
"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import exp, log
from statistics import NormalDist
from typing import Any, NamedTuple, Self

from predictor.forecast import Forecast
from predictor.learning.cells import NO_CORRECTION, TAIL_SHARE, Cell, Correction, better_half
from predictor.learning.kinds import Kind
from predictor.learning.observations import Ending
from predictor.learning.words import WordWeights

MOST_ACCOUNTS = 512  # pairs of a model and a tenant
MOST_CELLS = 128  # options and applications, in each account; and as many runs

_FEWEST_REQUESTS_STORED = 2  # most templates are seen once
_FEWEST_LENGTHS_FOR_WORDS = 4  # a name that is hardly used gets no table
_WORDS_DOUBT = 60.0  # the first errors are the levels' to learn, and both together would overshoot
# The lengths at which a level counts as much as its parent.
_TENANT_DOUBT, _CELL_DOUBT, _RUN_DOUBT = 4.0, 8.0, 20.0
_HANG_UP_DOUBT = 1.0
_NARROWEST_LOG, _LONGEST_LOG = 0.1, log(1e7)
_TELLING_BOUND_SHARE = 0.05  # a bound that nearly every answer would pass says nothing
_NORMAL = NormalDist()
_Z90 = _NORMAL.inv_cdf(1 - TAIL_SHARE)

Row = list[Any]  # for JSON: a model, a tenant, their figures, their cells, and their unclaimed cells


class Calibrated(NamedTuple):
    answer: Forecast  # if nothing cuts it off
    held: Forecast  # until it ends or its client hangs up


@dataclass(slots=True)
class _Account(Cell):
    cells: dict[int, Cell] = field(default_factory=dict)
    unclaimed: dict[int, list[float]] = field(default_factory=dict)  # see `migration`
    runs: dict[int, Cell] = field(default_factory=dict)
    words: WordWeights | None = None

    def row(self, names: tuple[str, str]) -> Row:
        cells = self.cells.items()
        stored = [[key, cell.figures()] for key, cell in cells if cell.requests >= _FEWEST_REQUESTS_STORED]
        return [*names, self.figures(), stored, list(map(list, self.unclaimed.items()))]


class Calibration:
    def __init__(self) -> None:
        self._accounts: dict[tuple[str, str], _Account] = {}
        self._votes: dict[str, list[float]] = {}  # by model: the weighted corrections, then the weights
        self._rows: dict[tuple[str, str], Row] = {}  # of the accounts unchanged since their row was made
        self._untold: set[tuple[str, str]] = set()
        self._requests = 0
        self._random = random.Random(0)

    def apply(self, kind: Kind, raw: Forecast, ngrams: bytes = b"") -> Calibrated:
        correction, words_shift, cells = self._look_up(kind, ngrams)
        if correction == NO_CORRECTION:
            return Calibrated(raw, _held(raw, cells))
        shift, below, above, mean_factor = correction
        centre, width_below, width_above = _shape(raw)
        shift += words_shift
        centre += shift
        p10 = _tokens(centre - width_below * exp(below))
        p90 = _tokens(centre + width_above * exp(above))
        answer = Forecast(p10, _tokens(centre), p90, _tokens(log(raw.mean + 1) + shift + mean_factor))
        return Calibrated(answer, _held(answer, cells))

    def learn(self, kind: Kind, raw: Forecast, tokens: float, ending: Ending, ngrams: bytes = b"") -> None:
        correction, words_shift, _ = self._look_up(kind, ngrams)
        account, cells = self._open(kind, correction)
        self._untold.add(kind[:2])
        self._requests += 1
        for cell in cells:
            cell.learn_ending(tokens, ending is Ending.HUNG_UP, self._requests)

        shift, below, above, _ = correction
        centre, width_below, width_above = _shape(raw)
        miss = log(tokens + 1) - centre - shift - words_shift
        if ending is not Ending.FINISHED:
            drawn = self._draw_above(miss, width_below * exp(below), width_above * exp(above))
            if drawn is None:
                return
            miss = drawn
        widths_off = miss / (width_above if miss > 0 else width_below)
        mean_ratio = exp(min(centre + miss - log(raw.mean + 1), _LONGEST_LOG))
        self._vote(kind.model, account, -1)
        for cell in cells:  # they learn the words' part too, since they must serve without them elsewhere
            cell.learn_length(miss + shift + words_shift, widths_off, mean_ratio)
        self._vote(kind.model, account, 1)
        if ngrams and account.lengths > _FEWEST_LENGTHS_FOR_WORDS:
            account.words = account.words or WordWeights()
            account.words.learn(ngrams, miss * account.lengths / (account.lengths + _WORDS_DOUBT))

    def to_rows(self) -> list[Row]:
        """It runs on the event loop, so it redoes only the accounts that changed."""
        return list(map(self._row, self._accounts))

    def take_news(self) -> list[Row]:
        """For other replicas: the accounts that have had an answer here since the last call."""
        untold, self._untold = self._untold, set()
        return [[*self._row(names)[:-1], []] for names in untold]

    @classmethod
    def from_rows(cls, rows: list[Row]) -> Self:
        calibration = cls()
        for row in rows:
            calibration.merge(row)
        return calibration

    def merge(self, row: Row) -> None:
        """Of each cell, keeps the version that has seen more requests. Raises ValueError or TypeError."""
        model, tenant, figures, cells, unclaimed = row
        account = self._account((model, tenant), NO_CORRECTION)
        self._vote(model, account, -1)
        try:
            account.adopt(figures)
        finally:
            self._vote(model, account, 1)
        account.unclaimed.update(unclaimed)
        self._adopt_cells(account, cells)

    def expect_a_change(self) -> None:
        """For a calibration that is put to another predictor: a few answers will now overrule it."""
        for account in self._accounts.values():
            for cell in (account, *account.cells.values()):
                cell.expect_a_change()
        self._rows = {}
        self._count_votes()

    def has_unclaimed(self, kind: Kind) -> bool:
        return bool((account := self._accounts.get(kind[:2])) and account.unclaimed)

    def claim(self, kind: Kind, old_key: int, key: int) -> None:
        if figures := self._accounts[kind[:2]].unclaimed.pop(old_key, None):
            self._adopt_cells(self._account(kind[:2], NO_CORRECTION), [(key, figures)])

    def _adopt_cells(self, account: _Account, cells: Iterable[tuple[int, list[float]]]) -> None:
        for key, figures in cells:
            account.cells[key] = (account.cells.get(key) or Cell(used_at=self._requests)).adopt(figures)
        if len(account.cells) > MOST_CELLS:
            account.cells = better_half(account.cells, self._requests)

    def _row(self, names: tuple[str, str]) -> Row:
        return self._rows.get(names) or self._rows.setdefault(names, self._accounts[names].row(names))

    def _look_up(self, kind: Kind, ngrams: bytes) -> tuple[Correction, float, list[Cell]]:
        """The levels' correction, the words' shift, and the cells of the options and the application."""
        correction: Correction = NO_CORRECTION
        if votes := self._votes.get(kind.model):
            shift, below, above, mean, weight = votes
            weight = max(weight, 1.0)
            correction = (shift / weight, below / weight, above / weight, mean / weight)
        account = self._accounts.get(kind[:2])
        if account is None:
            return correction, 0.0, []
        correction = account.refine(correction, _TENANT_DOUBT)
        find = account.cells.get
        template, tail = find(kind.head), find(kind.tail)
        if tail and (not template or tail.requests > 2 * template.requests):
            template = tail
        cells = [cell for cell in (find(kind.options), template) if cell]
        for cell in cells:
            correction = cell.refine(correction, _CELL_DOUBT)
        if run := account.runs.get(kind.run):
            correction = run.refine(correction, _RUN_DOUBT)
        return correction, account.words.shift(ngrams) if account.words else 0.0, cells

    def _account(self, names: tuple[str, str], start: Correction) -> _Account:
        """To be changed."""
        self._rows.pop(names, None)
        if names not in self._accounts:
            if len(self._accounts) >= MOST_ACCOUNTS:
                self._accounts = better_half(self._accounts, self._requests)
                self._rows = {each: self._rows[each] for each in self._rows.keys() & self._accounts.keys()}
                self._untold &= self._accounts.keys()
                self._count_votes()
            self._accounts[names] = _Account(*start, used_at=self._requests)
        return self._accounts[names]

    def _open(self, kind: Kind, start: Correction) -> tuple[_Account, list[Cell]]:
        """The account, and all the cells that a request teaches, the account included."""
        account, keys = self._account(kind[:2], start), (kind.options, kind.head, kind.tail)
        if len(account.cells) + len(keys) > MOST_CELLS:
            account.cells = better_half(account.cells, self._requests)
        cells, runs = account.cells, account.runs
        taught = [account, *[cells.get(key) or cells.setdefault(key, Cell(*start)) for key in keys]]
        if kind.run:
            runs[kind.run] = runs.pop(kind.run, Cell(*start))
            taught.append(runs[kind.run])
            if len(runs) > MOST_CELLS:  # runs end, so the one that has been quiet longest goes
                del runs[next(iter(runs))]
        return account, taught

    def _vote(self, model: str, account: _Account, sign: int) -> None:
        weight = sign * account.lengths / (account.lengths + _TENANT_DOUBT)
        shift, below, above, mean, weights = self._votes.get(model) or (*NO_CORRECTION, 0.0)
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


def _held(answer: Forecast, cells: list[Cell]) -> Forecast:
    """Hanging up is a habit of one program, so nothing is inherited from the tenant or the model."""
    share = weighted_tokens = 0.0
    for cell in cells:
        trust = cell.requests / (cell.requests + _HANG_UP_DOUBT)
        share += trust * (cell.hang_up_share - share)
        weighted_tokens += trust * (cell.hang_up_share * cell.hang_up_tokens - weighted_tokens)
    if share < TAIL_SHARE:
        return answer
    tokens = weighted_tokens / share
    p10, p50, p90, mean = answer
    return Forecast(
        min(p10, tokens),
        min(p50, tokens) if share >= 0.5 else p50,
        min(p90, tokens) if share >= 1 - TAIL_SHARE else p90,
        mean + share * (min(mean, tokens) - mean),
    )
