"""A request together with the length of its answer: what training and scoring read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from predictor.features import Features

_FULL_SOURCE_GROUPS = 500


class Example(NamedTuple):
    features: Features
    tokens: float
    weight: float = 1.0  # 1 is one independent observation
    group: str = ""  # related examples, such as a conversation's, share one; empty if it stands alone
    cut_short: bool = False  # cancelled or capped, so `tokens` is only a lower bound


def balance(sources: Mapping[str, Sequence[Example]]) -> list[Example]:
    """All the examples, weighted so that neither a much-repeated prompt nor a huge source dominates."""
    balanced = []
    for examples in filter(None, sources.values()):
        sizes = Counter(example.group or example.features for example in examples)
        share = min(1.0, _FULL_SOURCE_GROUPS / len(sizes))
        repeats = Counter(example.features._replace(model="") for example in examples)
        for example in examples:
            size = sizes[example.group or example.features]
            weight = share / (size * repeats[example.features._replace(model="")]) ** 0.5
            balanced.append(example._replace(weight=example.weight * weight))
    return balanced
