"""A request together with the length of its answer: what training and scoring read."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from predictor.features import Features

_LEAST_GROUP_CAP = 500  # a source counts as no more groups than this or the median source, whichever is more
# Answers to one prompt say nearly the same thing. The steps of one conversation hardly do.
_SAME_DISCOUNT, _RELATED_DISCOUNT = 0.75, 0.15


class Example(NamedTuple):
    features: Features
    tokens: float
    weight: float = 1.0  # 1 is one independent observation
    group: str = ""  # related examples, such as a conversation's, share one; empty if it stands alone
    cut_short: bool = False  # cancelled or capped, so `tokens` is only a lower bound
    token_limit: int | None = None


def balance(sources: Mapping[str, Sequence[Example]], most_groups: int | None = None) -> list[Example]:
    """All the examples, weighted so that neither a much-repeated prompt nor a huge source dominates."""
    group_sizes = {
        name: Counter(example.group or example.features for example in examples)
        for name, examples in sources.items()
        if examples
    }
    most_groups = most_groups or max(
        _LEAST_GROUP_CAP, statistics.median_high([0, *map(len, group_sizes.values())])
    )
    balanced = []
    for name, sizes in group_sizes.items():
        share = min(1.0, most_groups / len(sizes))
        repeats = Counter(example.features._replace(model="") for example in sources[name])
        for example in sources[name]:
            same = repeats[example.features._replace(model="")]
            related = max(1, sizes[example.group or example.features] / same)
            worth = share / (same**_SAME_DISCOUNT * related**_RELATED_DISCOUNT)
            balanced.append(example._replace(weight=example.weight * worth))
    return balanced
