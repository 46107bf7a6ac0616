"""Trains the bundled model on the corpus's training files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click

from corpus.labels import REAL_PROMPTS, read_rows, sources_in
from predictor.bundle import Bundle
from predictor.example import Example, balance
from predictor.features import extract_features
from predictor.manifest import BundleError
from predictor.training import TrainingError, train
from sidecar.errors import BadInput

_MOST_GROUPS = 400  # so that a huge benchmark counts for no more than a few hundred real conversations
_REAL_PROMPT_WEIGHT = 3.0
# Those whose `thinking_tokens` are a part of their `output_tokens`, and were chosen on validation.
_PAIRED = ("claude_code_entire", "reasoning_facts", "reasoning_physics")


def read_sources(directory: Path) -> dict[str, list[Example]]:
    return {source: list(_examples(directory, source)) for source in sources_in(directory)}


def train_bundle(sources: Mapping[str, Sequence[Example]]) -> Bundle:
    return train(balance(sources, _MOST_GROUPS))


def _examples(directory: Path, source: str) -> Iterator[Example]:
    weight = _REAL_PROMPT_WEIGHT if source in REAL_PROMPTS else 1.0
    for prompt, tokens, thinking_tokens, group in read_rows(directory, source):
        yield Example(extract_features(prompt), tokens, weight, group)
        # The same prompt with and without thinking, or its effect could not be told from the prompts'.
        if thinking_tokens and source in _PAIRED:
            twin = replace(prompt, thinking=None if prompt.thinking else True)
            twin_tokens = tokens if twin.thinking else max(tokens - thinking_tokens, 0)
            yield Example(extract_features(twin), twin_tokens, weight, group)


@click.command(help=__doc__)
@click.argument("lengths_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
def main(lengths_dir: Path, out: Path) -> None:
    try:
        train_bundle(read_sources(lengths_dir)).save(out)
    except (BadInput, BundleError, TrainingError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
