"""What stands in the way of pausing an answer."""

from collections.abc import Iterator
from enum import StrEnum, auto

from sidecar.protocols.reading import Json, positive_count, section


class Unpausable(StrEnum):
    """Why an answer cannot be paused."""

    OFF = auto()  # by the operator, or by the policy
    OPTED_OUT = auto()
    API = auto()  # not chat, or an engine that we cannot resume on
    NOT_STREAMED = auto()
    GRAMMAR = auto()
    CHOICES = auto()
    TOOLS = auto()
    THINKING = auto()
    SEED = auto()
    GREEDY = auto()
    STOP = auto()
    LOGPROBS = auto()
    IMAGES = auto()
    TEMPLATE = auto()
    CONTEXT = auto()
    UNCHECKED = auto()  # nothing rules it out, but its model's template has not been checked


def unpausable_reasons(body: Json) -> Iterator[Unpausable]:
    """What in a request makes a resumed answer differ from an unbroken one, or breaks it."""
    settings = body | section(body, "options")
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        yield Unpausable.API
        return
    last = messages[-1]
    if last.get("role") == "assistant" and not (
        isinstance(last.get("content"), str) and last.keys() == {"role", "content"}
    ):
        yield Unpausable.API
    forced_call = settings.get("tool_choice") not in (None, "auto", "none")
    constrained = section(body, "response_format").get("type") not in (None, "text")
    found = {
        Unpausable.GRAMMAR: forced_call
        or constrained
        or any(map(body.get, ("format", "grammar", "json_schema"))),
        Unpausable.CHOICES: (positive_count(body.get("n") or body.get("n_cmpl")) or 1) > 1,
        Unpausable.TOOLS: body.get("tools") or body.get("functions"),
        Unpausable.SEED: settings.get("seed") not in (None, -1),
        Unpausable.GREEDY: settings.get("temperature") == 0 or settings.get("top_k") == 1,
        Unpausable.STOP: settings.get("stop"),
        Unpausable.LOGPROBS: any(map(body.get, ("logprobs", "top_logprobs", "n_probs"))),
        Unpausable.IMAGES: any(map(_has_media, messages)),
    }
    yield from (unpausable for unpausable, present in found.items() if present)


def _has_media(message: Json) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    return bool(message.get("images")) or any(
        not isinstance(part, dict) or part.get("type") != "text" for part in parts
    )
