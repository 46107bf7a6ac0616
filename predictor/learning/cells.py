"""What calibration knows of one kind of request.

The estimates are stochastic approximations, in log tokens, and take constant time and space.
"""

from dataclasses import dataclass
from math import exp
from typing import Self, TypeVar

TAIL_SHARE = 0.1

_MEMORY_REQUESTS, _HANG_UP_MEMORY_REQUESTS = 200, 32
_LEAN_RATE, _LEAN_OF_A_CHANGE, _LENGTHS_AFTER_A_CHANGE = 1 / 16, 0.7, 6
_TAIL_GAIN = 8.0  # about twice what a normal would need, since the errors shrink as words are learned
_WIDEST_FACTOR_LOG = 3.0
_LARGEST_RATIO = 5.0  # one runaway generation must not move the mean of every request like it
_LARGEST_LOG, _LARGEST_COUNT = 100.0, 2.0**53  # past anything learned, and short of any overflow

# The logs of four factors: on every figure, on the widths below and above the median, and on the mean alone.
Correction = tuple[float, float, float, float]
NO_CORRECTION = (0.0, 0.0, 0.0, 0.0)


@dataclass(slots=True)
class Cell:
    shift: float = 0.0
    below: float = 0.0
    above: float = 0.0
    mean: float = 0.0
    lengths: int = 0
    lean: float = 0.0  # towards 1 if recent answers were all longer than expected, and -1 if shorter
    requests: int = 0
    hang_up_share: float = 0.0
    hang_up_tokens: float = 0.0
    used_at: int = 0

    def refine(self, parent: Correction, doubt: float) -> Correction:
        shift, below, above, mean = parent
        if self.lengths > 1:  # a wide gap that outlasts one answer is no accident
            doubt /= 1 + (self.shift - shift) ** 2
        trust = self.lengths / (self.lengths + doubt)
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
        step = 1 / (count + 20)
        self.below = _widen(self.below, -widths_off, step)
        self.above = _widen(self.above, widths_off, step)
        ratio = mean_ratio * exp(-self.mean)
        self.mean += step * ((ratio if ratio < _LARGEST_RATIO else _LARGEST_RATIO) - 1)

        self.lean += _LEAN_RATE * ((miss > clip / 2) - (miss < -clip / 2) - self.lean)
        if abs(self.lean) > _LEAN_OF_A_CHANGE:
            self.expect_a_change()

    def learn_ending(self, tokens: float, hung_up: bool, now: int) -> None:
        self.used_at = now
        self.requests += 1
        if hung_up or self.hang_up_share:
            step = 1 / min(self.requests, _HANG_UP_MEMORY_REQUESTS)
            self.hang_up_share += step * (hung_up - self.hang_up_share)
            if hung_up:
                self.hang_up_tokens += step / self.hang_up_share * (tokens - self.hang_up_tokens)

    def expect_a_change(self) -> None:
        self.lean, self.lengths = 0.0, min(self.lengths, _LENGTHS_AFTER_A_CHANGE)

    def figures(self) -> list[float]:
        """Rounded to about a hundredth of what one answer can change.

        An exact error would give away the model's exact forecast, and so the prompt. Any coarser, and
        replicas that take turns would each round away the other's small steps, and keep the large ones.
        """
        decimals = 1 + len(str(self.lengths))
        figures = (
            *(self.shift, self.below, self.above, self.mean, self.lengths, self.lean),
            *(self.requests, self.hang_up_share, self.hang_up_tokens),
        )
        return [round(figure, decimals) for figure in figures]

    def adopt(self, figures: list[float]) -> Self:
        """Takes them, unless it has seen more requests than they have. Raises ValueError or TypeError."""
        shift, below, above, mean, lengths, lean, requests, share, tokens = map(float, figures)
        if not (
            all(abs(each) < _LARGEST_LOG for each in (shift, below, above, mean, lean))
            and all(0 <= each < _LARGEST_COUNT for each in (lengths, requests, share, tokens))
        ):
            raise ValueError("a figure of calibration is out of range")
        if requests >= self.requests:
            self.shift, self.below, self.above, self.mean, self.lean = shift, below, above, mean, lean
            self.lengths, self.requests = int(lengths), int(requests)
            self.hang_up_share, self.hang_up_tokens = share, tokens
        return self


def _widen(factor_log: float, widths_off: float, step: float) -> float:
    """Settles where TAIL_SHARE of answers fall outside."""
    moved = factor_log + _TAIL_GAIN * step * ((widths_off > exp(factor_log)) - TAIL_SHARE)
    return moved if -_WIDEST_FACTOR_LOG < moved < _WIDEST_FACTOR_LOG else factor_log


Key = TypeVar("Key")
AnyCell = TypeVar("AnyCell", bound=Cell)


def better_half(cells: dict[Key, AnyCell], now: int) -> dict[Key, AnyCell]:
    """Use counts for more than age, so that a flood of names seen once evicts only its own."""

    def worth(entry: tuple[Key, AnyCell]) -> float:
        idle: float = (1 + now - entry[1].used_at) ** 0.25
        return min(entry[1].requests, _MEMORY_REQUESTS) / idle

    return dict(sorted(cells.items(), key=worth)[len(cells) // 2 :])
