"""Traffic with a rule that no prior knows and no template shows: zebras get long answers, quokkas short."""

import random

from predictor import Prompt, Turn
from predictor.learning.observations import Ending

TOKENS = {"zebra": 900, "quokka": 30}
_FILLERS = ["amber", "brisk", "cedar", "dusky", "eager", "frosty", "gentle", "hollow", "ivory", "jolly"]


def about(animal, filler="plain"):
    return (
        f"Please consider the following matter: the {filler} {animal}, and then tell me what you make of it."
    )


def requests(count, seed=0):
    """Pairs of a text and the length of its answer."""
    chance = random.Random(seed)
    for _ in range(count):
        animal = chance.choice(list(TOKENS))
        text = about(animal, " ".join(chance.sample(_FILLERS, 3)))
        yield text, round(TOKENS[animal] * chance.lognormvariate(0, 0.2))


def prompt(text, **options):
    return Prompt([Turn("user", text)], "m", **options)


def teach(forecaster, learner, pairs, tenant="127.0.0.1"):
    for text, tokens in pairs:
        learner.learn(forecaster.estimate(prompt(text), tenant), tokens, Ending.FINISHED)
