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
_BUCKET_BYTES = _FLOAT_BYTES = 4
_MOST_REQUESTS_AT_ONCE = 16  # their rows stay in the CPU's cache
_HALF_SHIFT, _HALF_BITS = np.array(13, np.int32), np.array(~0x70000000, np.int32)
_HALF_SCALE = np.array(2.0**112, np.float32)


@dataclass(frozen=True, eq=False)
class Lookup:
    """One stage's tables.

    `ngrams` has a row for each bucket: its weight in each of SCORES, then its rarity (inverse document
    frequency). A request's scores are its rows' summed weights over the root of their summed rarities.
    `wordiness` is how much longer a model's answers are than the text alone suggests, in log tokens.
    """

    ngrams: NDArray[np.float16]
    wordiness: Mapping[str, float]


class JoinedLookups:
    """Every stage's n-gram table side by side, so that a request fetches each of its buckets once."""

    def __init__(self, lookups: Sequence[Lookup], input_widths: Sequence[int]) -> None:
        self._count_bytes = [_FLOAT_BYTES * width - _LOOKED_UP.size for width in input_widths]
        table = np.hstack([lookup.ngrams for lookup in lookups], dtype=np.float16)
        self._bits = table.view(np.int16)
        views = np.hsplit(table, len(lookups))
        self.stages = tuple(Lookup(view, each.wordiness) for view, each in zip(views, lookups, strict=True))

    def inputs(self, features: Features) -> list[bytes]:
        """For each stage, little-endian float32: the counts that it knows, then the rest of INPUT_NAMES."""
        ngrams, counts, model = features
        rows = self._rows(ngrams)
        sums = _ONES[: len(rows)].dot(rows).tolist()  # quicker than sum()
        inputs = []
        for stage, count_bytes in zip(self.stages, self._count_bytes, strict=True):
            length, short, long, gap, rarity, *sums = sums
            norm = math.sqrt(rarity)
            wordiness, known = stage.wordiness.get(model, UNKNOWN_WORDINESS), model in stage.wordiness
            scores = _LOOKED_UP.pack(length / norm, short / norm, long / norm, gap / norm, wordiness, known)
            inputs.append(counts[:count_bytes] + scores)
        return inputs

    def inputs_of_many(self, requests: Sequence[Features]) -> list[NDArray[np.float32]]:
        """For each stage, a row for each request: exactly what `inputs` gives."""
        ngrams, counts, models = zip(*requests, strict=True)
        sums = np.empty((len(requests), self._bits.shape[1]), np.float32)
        for first in range(0, len(requests), _MOST_REQUESTS_AT_ONCE):
            some = ngrams[first : first + _MOST_REQUESTS_AT_ONCE]
            rows, start = self._rows(b"".join(some)), 0
            for each, its_sums in zip(some, sums[first:], strict=False):
                count = len(each) // _BUCKET_BYTES
                _ONES[:count].dot(rows[start : start + count], its_sums)
                start += count
        by_stage = sums.astype(float).reshape(len(requests), len(self.stages), -1)
        scores = by_stage[..., :-1] / np.sqrt(by_stage[..., -1:])
        inputs = np.empty((len(self.stages), len(requests), len(INPUT_NAMES)), np.float32)
        inputs[..., : len(COUNT_NAMES)] = np.frombuffer(b"".join(counts), "<f4").reshape(len(requests), -1)
        inputs[..., len(COUNT_NAMES) : -2] = scores.swapaxes(0, 1)
        inputs[..., -2] = [
            [each.wordiness.get(name, UNKNOWN_WORDINESS) for name in models] for each in self.stages
        ]
        inputs[..., -1] = [[name in each.wordiness for name in models] for each in self.stages]
        return [
            np.delete(each, slice(count_bytes // _FLOAT_BYTES, len(COUNT_NAMES)), axis=1)
            for each, count_bytes in zip(inputs, self._count_bytes, strict=True)
        ]

    def _rows(self, ngrams: bytes) -> NDArray[np.float32]:
        """Widens half precision by moving its bits: exact for finite numbers, and quicker than a cast."""
        bits = self._bits.take(np.frombuffer(ngrams, "<i4"), axis=0).astype(np.int32)
        bits <<= _HALF_SHIFT
        bits &= _HALF_BITS
        rows = bits.view(np.float32)
        rows *= _HALF_SCALE  # the difference between the exponents' biases
        return rows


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
        return tuple(Lookup(ngrams, wordiness) for ngrams, wordiness in stages)
