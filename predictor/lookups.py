"""The tables that turn a request's n-grams and model name into numbers for the trees.

They stand outside the ONNX graph because each of its nodes costs more than the whole lookup does here.
"""

import io
import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from predictor.features import COUNT_NAMES, Features
from predictor.window import MOST_NGRAMS

SCORES = ("length_score", "short_score", "long_score", "model_gap_score")
INPUT_NAMES = (*COUNT_NAMES, *SCORES, "wordiness", "model_known")
UNKNOWN_WORDINESS = 0.0

_LOOKED_UP = struct.Struct(f"<{len(INPUT_NAMES) - len(COUNT_NAMES)}f")
_ONES = np.ones(MOST_NGRAMS, np.float32)


@dataclass(frozen=True, eq=False)
class Lookup:
    """One stage's tables.

    `ngrams` has a row for each bucket: its weight in each of SCORES, then its rarity (inverse document
    frequency). A request's scores are its rows' summed weights over the root of their summed rarities.
    `wordiness` is how much longer a model's answers are than the text alone suggests, in log tokens.
    """

    ngrams: NDArray[np.float32]  # stored in half precision
    wordiness: Mapping[str, float]


class JoinedLookups:
    """Every stage's n-gram table side by side, so that a request fetches each of its buckets once."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self._ngrams = np.hstack([lookup.ngrams for lookup in lookups])
        views = np.hsplit(self._ngrams, len(lookups))
        self.stages = tuple(Lookup(view, each.wordiness) for view, each in zip(views, lookups, strict=True))

    def inputs(self, features: Features) -> list[bytes]:
        """For each stage, little-endian float32: one for each of INPUT_NAMES."""
        ngrams, counts, model = features
        rows = self._ngrams.take(np.frombuffer(ngrams, "<i4"), axis=0)
        sums = _ONES[: len(rows)].dot(rows).tolist()  # quicker than sum()
        inputs = []
        for stage in self.stages:
            length, short, long, gap, rarity, *sums = sums
            norm = math.sqrt(rarity)
            wordiness, known = stage.wordiness.get(model, UNKNOWN_WORDINESS), model in stage.wordiness
            scores = _LOOKED_UP.pack(length / norm, short / norm, long / norm, gap / norm, wordiness, known)
            inputs.append(counts + scores)
        return inputs


def pack_lookups(lookups: tuple[Lookup, ...]) -> bytes:
    file = io.BytesIO()
    np.savez_compressed(
        file,
        ngrams=np.array([lookup.ngrams for lookup in lookups], np.float16),
        wordiness_json=json.dumps([dict(lookup.wordiness) for lookup in lookups]).encode(),
    )
    return file.getvalue()


def unpack_lookups(content: bytes) -> tuple[Lookup, ...]:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        stages = zip(arrays["ngrams"], json.loads(arrays["wordiness_json"].item()), strict=True)
        return tuple(Lookup(ngrams.astype(np.float32), wordiness) for ngrams, wordiness in stages)
