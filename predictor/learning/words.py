"""Learns which words go with longer answers, by online regression on a request's hashed n-grams.

A dictionary would read the words back from these weights, so they exist only in memory.
"""

import numpy as np
from numpy.typing import NDArray

from predictor.window import MOST_NGRAMS

_ONES = np.ones(MOST_NGRAMS, np.float32)
_BUCKETS = 1 << 14
_MASK = np.array(_BUCKETS - 1, np.int32)
_MOST_SIGHTINGS = 255
# A word's step shrinks as it is seen, so that a template's fixed words soon leave the errors to the others.
_STEPS = np.arange(1, _MOST_SIGHTINGS + 2, dtype=np.float32) ** -0.5
_NEXT_SIGHTING = np.minimum(np.arange(1, _MOST_SIGHTINGS + 2), _MOST_SIGHTINGS).astype(np.uint8)
_DAMPING = 25.0  # as many new n-grams as take half of an error between them
_LARGEST_MISS = 1.5  # in log tokens


class WordWeights:
    __slots__ = ("_sightings", "_weights")

    def __init__(self) -> None:
        self._weights = np.zeros(_BUCKETS, np.float32)
        self._sightings = np.zeros(_BUCKETS, np.uint8)

    def shift(self, ngrams: bytes) -> float:
        """In log tokens."""
        return _sum(self._weights.take(_buckets(ngrams)))

    def learn(self, ngrams: bytes, miss: float) -> None:
        buckets = _buckets(ngrams)
        sightings = self._sightings.take(buckets)
        steps = _STEPS.take(sightings)
        steps *= max(-_LARGEST_MISS, min(miss, _LARGEST_MISS)) / (_sum(steps) + _DAMPING)
        steps += self._weights.take(buckets)
        self._weights.put(buckets, steps)
        self._sightings.put(buckets, _NEXT_SIGHTING.take(sightings))


def _sum(values: NDArray[np.float32]) -> float:
    return float(_ONES[: len(values)].dot(values))  # quicker than sum()


def _buckets(ngrams: bytes) -> NDArray[np.int32]:
    buckets: NDArray[np.int32] = np.frombuffer(ngrams, "<i4") & _MASK
    return buckets
