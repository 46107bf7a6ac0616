"""Proves that an engine would carry an answer on, by having it render the prompt with and without the text.

A template that closes the last turn would start the answer again under status 200, and an Ollama that is
short of context would silently drop the user's message. Both show in the rendered prompt.
"""

import asyncio
import re

from sidecar.engines.base import Engine
from sidecar.protocols import Json
from sidecar.protocols.continuation import Continuation
from sidecar.protocols.reading import as_json
from sidecar.protocols.unpausable import Unpausable

CONTEXT_MARGIN_TOKENS = 128
_PADDING = " a" * CONTEXT_MARGIN_TOKENS  # a token each, in every tokeniser that we know of
# A model wrote its own thinking tags, which we never saw; all else must match to the byte.
_THINKING_TAG = re.compile(r"\s*(?:<[^<>\s]{1,32}>|\[[^\[\]\s]{1,32}\])?\s*")


async def why_not_resumable(
    engine: Engine, path: str, body: Json, continuation: Continuation
) -> Unpausable | None:
    """None if the answer so far can be resumed, with room to spare. Raises httpx.HTTPError."""
    if not as_json(body):  # nested too deep to be written again, perhaps in a field that is not rendered
        return Unpausable.API
    thinking, text = continuation.thinking, continuation.text
    padded_body = engine.continuation(continuation.resumed(body, _PADDING))
    original, padded = await asyncio.gather(engine.render(path, body), engine.render(path, padded_body))
    if original is None:  # it is busy, wants a key or is too old; that says nothing of the template
        return Unpausable.API
    if padded is None:
        return Unpausable.TEMPLATE
    if continues(original, padded, *((thinking, text + _PADDING) if text else (thinking + _PADDING, ""))):
        return None if await engine.has_room_for(padded, body) else Unpausable.CONTEXT
    # Ollama makes room by dropping whole messages, so the prompt then holds less than it should.
    dropped_some = len(padded) < len(original) + len(text or thinking) + len(_PADDING)
    return Unpausable.CONTEXT if dropped_some else Unpausable.TEMPLATE


def continues(original: str, resumed: str, thinking: str, text: str) -> bool:
    """Whether `resumed` is the original prompt and then the answer so far, with its turn left open."""
    if not thinking:
        return resumed == original + text
    if not resumed.startswith(original) or not resumed.endswith(text or thinking):
        return False
    added = resumed[len(original) : len(resumed) - len(text)]
    opening, found, closing = added.partition(thinking.strip())
    closed_rightly = bool(closing.strip()) == bool(text)
    return bool(
        found and closed_rightly and _THINKING_TAG.fullmatch(opening) and _THINKING_TAG.fullmatch(closing)
    )
