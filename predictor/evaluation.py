"""Pairs forecasts with what happened, and trains the models that a leave-one-source-out score needs."""

from collections.abc import Mapping, Sequence

from predictor.bundle import Bundle
from predictor.example import Example, balance
from predictor.scoring import Outcome
from predictor.training import train


def outcomes_of(bundle: Bundle, examples: Sequence[Example]) -> list[Outcome]:
    """For the replies that ran to their end; the others have no length to compare."""
    finished = [example for example in examples if not example.cut_short]
    forecasts = bundle.forecast_many([example.features for example in finished])
    return [
        Outcome(forecast.capped(example.token_limit), example.tokens)  # as it would be served
        for forecast, example in zip(forecasts, finished, strict=True)
    ]


def train_without(source: str, sources: Mapping[str, Sequence[Example]]) -> Bundle:
    """From scratch, since the bundled model may have seen the source, and without its groups."""
    groups = {example.group for example in sources[source]} - {""}
    others = {
        name: [example for example in examples if example.group not in groups]
        for name, examples in sources.items()
        if name != source
    }
    return train(balance(others))
