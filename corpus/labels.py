"""Reads the corpus as a proxy would see it, by putting back what the rows' requests omit."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from predictor import Prompt
from predictor.features import EFFORTS
from sidecar.tools.records import read_records

REAL_PROMPTS = ("arena_hard", "arena_llama", "oasst", "ru_arena", "wildchat")
AGENTS = ("claude_code_entire", "livemcp", "mini_swe_gemini", "tau2")
THINKING = ("reasoning_facts", "reasoning_physics", "reasoning_traces")
_FORCED_TOOL = ("arxiv_digest",)


class Row(NamedTuple):
    prompt: Prompt
    tokens: int
    thinking_tokens: int
    group: str


def sources_in(directory: Path) -> list[str]:
    return sorted(path.name.partition(".")[0] for path in directory.glob("*.jsonl*"))


def read_rows(directory: Path, source: str) -> Iterator[Row]:
    """In the file's order. An engine would say that the model thinks, and a request would give the effort."""
    for record in read_records(directory.glob(f"{source}.jsonl*")):
        prompt = record.prompt()
        prompt.forced_tool = source in _FORCED_TOOL
        if source in THINKING:
            suffix = prompt.model.rpartition("-")[2]
            prompt.thinking, prompt.effort = True, suffix if suffix in EFFORTS else None
        tokens, thinking_tokens = record.tokens("output_tokens"), record.optional_amount("thinking_tokens")
        yield Row(prompt, round(tokens), round(thinking_tokens or 0), record.label("group"))
