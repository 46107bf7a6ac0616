"""Chooses the `num_ctx` to send, since Ollama loads a model again for any change in it, however small."""

from collections.abc import Mapping
from typing import NamedTuple

import orjson

from sidecar.protocols.reading import Json, positive_count

_MAX_GROWTH = 1.5  # a larger step is no growing conversation, but somebody's choice
_STEPS_PER_DOUBLING = 4


class Runner(NamedTuple):
    context_tokens: int
    options: str  # as `Work.runner_options`


def shared_runner(asked_options: str, in_use: Mapping[str, int | None]) -> Runner | None:
    """None if the request is best left alone.

    `in_use` has the options of the model's runners, loaded or awaited, with any context that Ollama stated.
    """
    asked = orjson.loads(asked_options)
    if asked_options in in_use or not (asked_tokens := positive_count(asked.get("num_ctx"))):
        return None
    fitting, is_growing = [], False
    for options, stated_tokens in in_use.items():
        other = orjson.loads(options or "{}")
        chosen_tokens = positive_count(other.get("num_ctx"))
        if _but_context(other) == _but_context(asked) and (tokens := chosen_tokens or stated_tokens):
            # One that is far larger may not fit in memory, and would fail every request that joined it.
            is_safe = tokens == stated_tokens or tokens <= _MAX_GROWTH * asked_tokens
            if tokens >= asked_tokens and is_safe:
                fitting.append(Runner(tokens, options))
            is_growing |= tokens < asked_tokens <= _MAX_GROWTH * (chosen_tokens or 0)
    if fitting or not is_growing:
        return min(fitting, default=None)
    step = max(2 ** (asked_tokens.bit_length() - 1) // _STEPS_PER_DOUBLING, 1)
    tokens = -(-asked_tokens // step) * step
    return Runner(tokens, orjson.dumps(asked | {"num_ctx": tokens}).decode())


def _but_context(options: Json) -> Json:
    return {name: value for name, value in options.items() if name != "num_ctx"}
