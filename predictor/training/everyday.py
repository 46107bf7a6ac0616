"""Reads `everyday.txt`, the model-labelled requests that join the data when training starts from scratch."""

from pathlib import Path

import numpy as np

from predictor.example import Example
from predictor.features import extract_features
from predictor.prompt import Prompt, Turn

_WEIGHT_OF_A_LINE = 2.0
_DRAWS_OF_A_LINE = 6
_SIGMA = 0.5  # of log length around the label


def everyday_examples() -> list[Example]:
    sections: dict[str, list[str]] = {}
    for line in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            section = sections[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            section.append(line.replace("\\n", "\n"))
    texts = sections.pop("texts")
    random = np.random.default_rng(0)
    return [
        Example(
            extract_features(Prompt([Turn("user", request.format(texts[draw % len(texts)]))])),
            int(tokens) * random.lognormal(0, _SIGMA),
            _WEIGHT_OF_A_LINE / _DRAWS_OF_A_LINE,
            group=request,
        )
        for tokens, requests in sections.items()
        for request in requests
        for draw in range(_DRAWS_OF_A_LINE)
    ]
