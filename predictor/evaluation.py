"""Pairs forecasts with what happened, and leaves a source out of training."""

from collections.abc import Mapping, Sequence

from predictor.bundle import Bundle
from predictor.example import Example
from predictor.scoring import Outcome


def outcomes_of(bundle: Bundle, examples: Sequence[Example]) -> list[Outcome]:
    """For the replies that ran to their end; the others have no length to compare."""
    finished = [example for example in examples if not example.cut_short]
    forecasts = bundle.forecast_many([example.features for example in finished])
    return [
        Outcome(forecast.capped(example.token_limit), example.tokens)  # as it would be served
        for forecast, example in zip(forecasts, finished, strict=True)
    ]


def without(source: str, sources: Mapping[str, Sequence[Example]]) -> dict[str, list[Example]]:
    """The other sources, less the groups that they share with this one."""
    groups = {example.group for example in sources[source]} - {""}
    return {
        name: [example for example in examples if example.group not in groups]
        for name, examples in sources.items()
        if name != source
    }
