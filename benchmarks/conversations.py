"""Real people's prompts, from a folder of data, for the benchmarks that send them to an engine."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from corpus.labels import REAL_PROMPTS
from sidecar.tools.records import read_records


@dataclass(frozen=True, slots=True)
class Prompt:
    id: str
    source: str
    messages: list[dict[str, str]]


def read_conversations(data_dir: Path) -> list[list[Prompt]]:
    """Rows that open with the same message are one conversation, whichever model or turn they hold."""
    by_group: defaultdict[str, list[Prompt]] = defaultdict(list)
    for source in REAL_PROMPTS:
        for line in read_records([data_dir / f"{source}.jsonl.gz"]):
            row = line.body
            by_group[row["group"]].append(Prompt(row["id"], source, row["messages"]))
    return list(by_group.values())


def shuffled_prompts(conversations: Sequence[Sequence[Prompt]], max_bytes: int, seed: int) -> list[Prompt]:
    """One prompt from each conversation that has any small enough, in random order."""

    def fits(prompt: Prompt) -> bool:
        return sum(len(message["content"].encode()) for message in prompt.messages) <= max_bytes

    rng = random.Random(seed)
    choices = (list(filter(fits, conversation)) for conversation in conversations)
    prompts = [rng.choice(fitting) for fitting in choices if fitting]
    rng.shuffle(prompts)
    return prompts
