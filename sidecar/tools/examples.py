"""Turns the requests in users' files into features, a batch at a time, to train on or to forecast."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from gpu_probe.kernels import Kernels
from predictor import Prompt
from predictor.example import Example
from predictor.features import Features, Outline, Scanner, extract_many, outline_of
from sidecar.errors import BadInput
from sidecar.tools.records import Record, read_records

Label = TypeVar("Label")

BATCH_PROMPTS = 4096
_CUT_SHORT_REASONS = ("length", "cancelled")
_SUFFIXES = re.compile(r"(\.(jsonl|ndjson|json|csv|tsv|txt))?(\.gz)?$", re.IGNORECASE)


def read_examples(paths: Iterable[str | Path], scan: Scanner | None = None) -> dict[str, list[Example]]:
    """Requests with their "output_tokens", by their "source" or else their file's name."""
    sources: dict[str, list[Example]] = {}
    for rows, labels in in_batches(map(_labelled, read_records(paths)), scan or Kernels().scan):
        for features, (source, example_of) in zip(rows, labels, strict=True):
            sources.setdefault(source, []).append(example_of(features))
    return sources


def in_batches(
    prompts: Iterable[tuple[Prompt, Label]], scan: Scanner, size: int = BATCH_PROMPTS
) -> Iterator[tuple[list[Features], list[Label]]]:
    """Features and labels, in order. What precedes a bad record is given before its error is raised."""
    outlines: list[Outline] = []  # a whole batch of prompts could fill the memory
    labels: list[Label] = []
    try:
        for prompt, label in prompts:
            outlines.append(outline_of(prompt))
            labels.append(label)
            if len(labels) == size:
                yield extract_many(outlines, scan), labels
                outlines, labels = [], []
    except BadInput:
        yield extract_many(outlines, scan), labels
        raise
    yield extract_many(outlines, scan), labels


def _labelled(record: Record) -> tuple[Prompt, tuple[str, Callable[[Features], Example]]]:
    prompt, tokens = record.prompt(), record.tokens("output_tokens")
    at_limit = prompt.token_limit is not None and tokens >= prompt.token_limit
    example_of = partial(
        Example,
        tokens=tokens,
        group=record.label("group"),
        cut_short=at_limit or record.label("finish_reason").lower() in _CUT_SHORT_REASONS,
        token_limit=prompt.token_limit,
    )
    source = record.label("source") or _SUFFIXES.sub("", Path(record.file).name)
    return prompt, (source, example_of)
