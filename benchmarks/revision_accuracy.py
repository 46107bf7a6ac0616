"""What is left of an answer when its thinking ends or a tool call begins, and how well that is known.

    python -m benchmarks.revision_accuracy TRAIN_DIR

It fits the figures of policies/estimates/rest.py on four groups in five, and scores them on the fifth. The
forecast to beat knows each file and model's own quantiles, as a calibrated one would. The error is in tokens
left: the mean absolute one, and in brackets the geometric mean of the factor between expected and actual.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from policies.estimates import rest
from policies.estimates.length import Length
from sidecar.protocols.loops import KEPT_CHARS, ends_in_a_loop
from sidecar.tools.records import read_records

Row = dict[str, Any]

_THINKING_FILES = ("reasoning_facts", "reasoning_physics", "claude_code_entire")
_AGENT_FILES = ("claude_code_entire", "livemcp", "tau2")
_LOOK_EVERY_CHARS = 50


class Moment(NamedTuple):
    source: str
    is_held_out: bool
    forecast: Length
    written: float
    left: float


def _rows(path: Path) -> Iterator[Row]:
    return (record.body for record in read_records([path]))


def _is_held_out(row: Row) -> bool:
    return int(row["group"], 16) % 5 == 0


def _forecasts(rows: Sequence[Row]) -> dict[str, Length]:
    tokens: dict[str, list[int]] = defaultdict(list)
    for row in rows:
        tokens[row["model"]] += [] if _is_held_out(row) else [row["output_tokens"]]
    pooled = list(itertools.chain(*tokens.values()))
    figures = {model: np.array(each or pooled) for model, each in tokens.items()}
    return {
        model: Length(*np.quantile(each, (0.1, 0.5, 0.9)), each.mean())  # type: ignore[call-arg]
        for model, each in figures.items()
    }


def _call_tokens(row: Row, following: Row | None) -> float:
    """An answer is in the next step's history. Its calls get their share of its tokens, by characters."""
    turns = following["messages"][len(row["messages"]) :] if following else []
    if not (turns and (calls := turns[0].get("tool_calls"))):
        return 0.0
    call_chars = sum(len(call["function"]["name"] + call["function"]["arguments"]) for call in calls)
    share = call_chars / (call_chars + len(turns[0].get("content") or ""))
    return float(share * (row["output_tokens"] - row.get("thinking_tokens", 0)))


def _moments(directory: Path, source: str, *, of_calls: bool) -> Iterator[Moment]:
    rows = list(_rows(directory / f"{source}.jsonl.gz"))
    forecasts, steps = _forecasts(rows), {(row.get("run"), row.get("step")): row for row in rows}
    for row in rows:
        total = row["output_tokens"]
        if of_calls:
            left = _call_tokens(row, steps.get((row["run"], row["step"] + 1)))
        else:
            left = total - (row.get("thinking_tokens") or total)
        if left >= 1:
            yield Moment(source, _is_held_out(row), forecasts[row["model"]], total - left, left)


def _fit(moments: Sequence[Moment]) -> rest.Rest:
    """Each file counts the same."""
    sizes = Counter(each.source for each in moments)
    weights = [1 / sizes[each.source] for each in moments]
    multiples = [each.left / rest.unit_tokens(each.forecast) for each in moments]
    figures = np.quantile(multiples, (0.1, 0.5, 0.9), weights=weights, method="inverted_cdf")
    return rest.Rest(*(round(float(each), 2) for each in figures))


def _errors(moments: Sequence[Moment], fit: rest.Rest | None) -> str:
    expected = np.array(
        [
            (fit.length(each.forecast, each.written) if fit else each.forecast).remaining(each.written)
            for each in moments
        ]
    )
    left = np.array([each.left for each in moments])
    factor = math.exp(np.abs(np.log(expected.clip(1) / left)).mean())
    return f"{np.abs(expected - left).mean():9.0f} ({factor:4.1f}x)"


def _report(title: str, moments: Sequence[Moment], in_use: rest.Rest) -> None:
    training = [each for each in moments if not each.is_held_out]
    click.echo(f"{title}: {_fit(training)}")
    click.echo(f"{'Answers':>28}{'Forecast':>17}{'Revised':>17}{'File left out':>17}")
    for source in dict.fromkeys(each.source for each in moments):
        held_out = [each for each in moments if each.is_held_out and each.source == source]
        without = _fit([each for each in training if each.source != source])
        errors = "".join(_errors(held_out, fit) for fit in (None, in_use, without))
        click.echo(f"{source:20}{len(held_out):8}{errors}")


def _report_loops(directory: Path) -> None:
    """Earlier answers and tools' results are in the histories. The latter have most tables and code."""
    texts: dict[str, set[str]] = {"assistant": set(), "tool": set()}
    for path in sorted(directory.glob("*.jsonl.gz")):
        for turn in (turn for row in _rows(path) for turn in row["messages"] if turn["role"] in texts):
            texts[turn["role"]].add(turn.get("content") or "")
    for role, each in texts.items():
        long = [text for text in each if len(text) > 1000]
        looping = sum(
            any(
                ends_in_a_loop(text[max(end - KEPT_CHARS, 0) : end])
                for end in range(0, len(text), _LOOK_EVERY_CHARS)
            )
            for text in long
        )
        click.echo(
            f"{role} turns of over 1,000 characters that are ever taken for a loop: {looping} of {len(long)}"
        )


@click.command(help=__doc__)
@click.argument("train_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(train_dir: Path) -> None:
    for title, sources, in_use in (
        ("Thinking has ended", _THINKING_FILES, rest.AFTER_THINKING),
        ("A tool call has begun", _AGENT_FILES, rest.IN_A_CALL),
    ):
        of_calls = sources is _AGENT_FILES
        _report(
            title, [each for name in sources for each in _moments(train_dir, name, of_calls=of_calls)], in_use
        )
    _report_loops(train_dir)


if __name__ == "__main__":
    main()
