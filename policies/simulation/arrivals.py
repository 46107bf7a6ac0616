"""Seeded traffic: which requests are sent, and when."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def burst() -> Iterator[float]:
    """Arrival times without end, all at the start."""
    return itertools.repeat(0.0)


def poisson(rate_per_s: float, seed: int) -> Iterator[float]:
    """Arrival times of a Poisson process, in seconds and without end. The first is at the start."""
    # Each generator salts the seed, so that one seed does not tie the gaps to the order.
    rng = random.Random(f"poisson {seed}")
    gaps_s = (rng.expovariate(rate_per_s) for _ in itertools.count())
    return itertools.accumulate(gaps_s, initial=0.0)


def shuffled(population: Sequence[T], seed: int) -> Iterator[T]:
    """Members in random order, without end. None comes again until all have come."""
    rng = random.Random(f"shuffled {seed}")
    while population:
        yield from rng.sample(population, len(population))
