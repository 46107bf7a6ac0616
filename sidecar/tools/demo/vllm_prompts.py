"""The simulated vLLM's chat template and tokenizer."""

import re
from dataclasses import replace

from starlette.exceptions import HTTPException

from predictor import Prompt, Turn
from sidecar.protocols import read_prompt
from sidecar.tools.demo.replies.base import Json

# The tokens of `answers`, with the spaces that make them add up to the text.
_TOKEN = re.compile(r"\s*\S{1,12}|\s+")


def read_text(body: Json) -> tuple[Prompt, list[str]]:
    """A completion's prompt, and its tokens."""
    text = body.get("prompt")
    if not text or not isinstance(text, str):
        raise HTTPException(400, "prompt must be a string that is not empty")
    return read_prompt(body), _TOKEN.findall(text)


def read_chat(body: Json) -> tuple[Prompt, list[str]]:
    """A conversation, ending in the turn that the model is to go on with, and its tokens."""
    prompt = read_prompt(body)
    if not prompt.turns:
        raise HTTPException(400, "messages must hold at least one message")
    continues, adds_turn = body.get("continue_final_message"), body.get("add_generation_prompt", True)
    if continues and adds_turn:
        raise HTTPException(400, "continue_final_message needs add_generation_prompt to be false")
    tokens = []
    for role, text in prompt.turns:
        tokens += [f"<{role}>", *_TOKEN.findall(text), "<end>"]
    if continues:
        return prompt, tokens[:-1]
    if adds_turn:
        tokens.append("<assistant>")
    return replace(prompt, turns=[*prompt.turns, Turn("assistant", "")]), tokens


def block_hashes(tokens: list[str], block_tokens: int) -> list[int]:
    """One for each whole block, covering all that precedes it too. They hold only within this process."""
    hashes, last = [], 0
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        last = hash((last, *tokens[end - block_tokens : end]))
        hashes.append(last)
    return hashes
