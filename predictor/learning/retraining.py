"""Trains a candidate on live traffic and judges it. Imports XGBoost, so it runs in a child process."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from predictor.bundle import Bundle
from predictor.example import Example, balance
from predictor.features import extract_features
from predictor.learning.calibration import Calibration
from predictor.learning.observations import Ending, Observation
from predictor.learning.promotion import Verdict, judge, split
from predictor.prompt import Prompt
from predictor.training import train
from predictor.window import BUCKETS

FEWEST_PROMPTS_SHARING = 10
_NEGLIGIBLE_RARITY = 1e-3


def retrain(
    prior: Bundle, incumbent: Bundle, shares: Sequence[Sequence[Observation]]
) -> tuple[Verdict, Bundle, Calibration]:
    """Always from the prior, so that a bundle never grows past one more stage. Raises `TrainingError`."""
    older, newer = split(shares)
    by_tenant = {
        str(number): [
            Example(each.features, each.tokens, cut_short=each.ending is not Ending.FINISHED)
            for each in share
        ]
        for number, share in enumerate(older)
    }
    candidate = _train_on_shared_ngrams(balance(by_tenant), prior)
    rows = [each.features for each in newer]
    verdict, calibration = judge(newer, incumbent.forecast_many(rows), candidate.forecast_many(rows))
    return verdict, candidate, calibration


def _train_on_shared_ngrams(examples: Sequence[Example], prior: Bundle) -> Bundle:
    """A bundle goes to disk, and shows which n-grams it saw. So it sees none that few prompts have."""
    texts = {example.features.ngrams for example in examples}
    shared = np.bincount(np.frombuffer(b"".join(texts), "<i4"), minlength=BUCKETS) >= FEWEST_PROMPTS_SHARING
    shared[np.frombuffer(extract_features(Prompt()).ngrams, "<i4")] = True  # so that no row is left empty

    def without_rare_ngrams(example: Example) -> Example:
        buckets = np.frombuffer(example.features.ngrams, "<i4")
        return example._replace(features=example.features._replace(ngrams=buckets[shared[buckets]].tobytes()))

    bundle = train([without_rare_ngrams(example) for example in examples], prior)
    # Requests come with their rare n-grams, which must count for as little as they did in training.
    *earlier, learned = bundle.lookups
    table = learned.ngrams.copy()
    table[~shared, -1] = np.float16(_NEGLIGIBLE_RARITY)
    return Bundle(bundle.graph, (*earlier, dataclasses.replace(learned, ngrams=table)))
