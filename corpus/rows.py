"""Turns answers into the rows that training reads, and splits them by prompt."""

import gzip
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from corpus.answers import Answer
from corpus.scrubbing import scrub

Row = dict[str, Any]
CountTokens = Callable[[str], int]

MAX_REQUEST_CHARS = 40_000
TEST_PERCENT = 15


def rows(
    source: str, answers: Iterable[Answer], count_tokens: CountTokens, share: float = 1
) -> Iterator[Row]:
    """Keeps `share` of the answers, chosen by hash. A run is kept or left out whole."""
    seen: Counter[tuple[str, str]] = Counter()
    for answer in answers:
        prompt = next((each["content"] for each in answer.messages if each["role"] == "user"), "")
        too_long = sum(len(each["content"]) for each in answer.messages) > MAX_REQUEST_CHARS
        if not answer.step and (
            too_long or not prompt.strip() or not (answer.text + answer.thinking).strip()
        ):
            continue
        group = group_of(answer.step.subject if answer.step else scrub(prompt))
        seen[answer.model, group] += 1
        row_id = _digest(f"{source} {answer.model} {group} {seen[answer.model, group]}")
        run = answer.step and _digest(f"{source} {answer.step.run}")
        if int(run or row_id, 16) >= share * 16**16:
            continue
        thinking_tokens = count_tokens(answer.thinking) + answer.hidden_tokens
        row: Row = {
            "id": row_id,
            "source": source,
            "task": answer.task,
            "model": answer.model,
            "messages": [_scrubbed(each) for each in answer.messages],
            "output_tokens": thinking_tokens + count_tokens(answer.text),
            "output_chars": len(answer.thinking) + len(answer.text),
            "group": group,
        }
        if answer.tools:
            row["tools"] = answer.tools
        if thinking_tokens:
            row["thinking_tokens"] = thinking_tokens
        if answer.step:
            row |= {"run": run, "step": answer.step.index, "steps": answer.step.count}
            if answer.step.gap_s is not None:
                row["gap_s"] = answer.step.gap_s
        yield row


def group_of(prompt: str) -> str:
    return _digest(" ".join(prompt.lower().split()))


def split_of(group: str) -> str:
    return "test" if int(group, 16) % 100 < TEST_PERCENT else "lengths"


def write(out: Path, source: str, every_row: Iterable[Row]) -> dict[str, int]:
    """Returns each split's number of rows. The same rows give the same bytes."""
    splits: dict[str, list[Row]] = {"lengths": [], "test": []}
    for row in sorted(every_row, key=lambda row: row["group"]):
        splits[split_of(row["group"])].append(row)
    for split, its_rows in splits.items():
        (out / split).mkdir(parents=True, exist_ok=True)
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in its_rows)
        data = gzip.compress(lines.encode(errors="replace"), compresslevel=6, mtime=0)
        (out / split / f"{source}.jsonl.gz").write_bytes(data)
    return {split: len(its_rows) for split, its_rows in splits.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _scrubbed(value: Any) -> Any:
    match value:
        case str():
            return scrub(value)
        case list():
            return [_scrubbed(each) for each in value]
        case dict():
            return {key: _scrubbed(each) for key, each in value.items()}
    return value
