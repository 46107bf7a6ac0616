"""The fields that commands read: how they may be spelled, and what a table's cell holds for each."""

import re
from functools import lru_cache

from sidecar.protocols.reading import ALL_LIMIT_FIELDS

# Arrival, prompt tokens and output tokens.
OUR_TRACE = ("arrival_s", "input_tokens", "output_tokens")
AZURE_TRACE = ("timestamp", "ContextTokens", "GeneratedTokens")
MOONCAKE_TRACE = ("timestamp", "input_length", "output_length")
TRACE_FIELDS = frozenset({*OUR_TRACE, *AZURE_TRACE, *MOONCAKE_TRACE})
PROMPT_FIELDS = frozenset({"prompt", "messages"})
_RUN_COUNTS, _RUN_TIMES = frozenset({"step", "prefix_tokens"}), frozenset({"gap_s", "api_s"})
RUN_FIELDS = _RUN_COUNTS | _RUN_TIMES | {"run"}

COUNTS = _RUN_COUNTS | {*OUR_TRACE[1:], *AZURE_TRACE[1:], *MOONCAKE_TRACE[1:], *ALL_LIMIT_FIELDS, "seed"}
NUMBERS = (
    COUNTS | TRACE_FIELDS | _RUN_TIMES | {"temperature", "top_p", "frequency_penalty", "presence_penalty"}
)
LABELS = frozenset({"run", "tenant", "class", "model", "source", "group", "finish_reason"})
PROSE = frozenset({"prompt", "system"})
STRUCTURES = frozenset({"messages", "tools", "options", "hash_ids"})
KNOWN = NUMBERS | LABELS | PROSE | STRUCTURES

_WORD_GAP = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


def snake_case(name: str) -> str:
    return _WORD_GAP.sub("_", name).strip("_").lower()


_BY_SPELLING = {spelling: field for field in KNOWN for spelling in (field.lower(), snake_case(field))}
_BY_SPELLING["service_class"] = "class"  # as `simulate --rows` heads it
_BY_SPELLING["stop"] = "stop"  # of no one kind: a reason in a trace, and text or a list in a request


@lru_cache(maxsize=1024)
def field_named(name: str) -> str:
    """`Input Tokens` and `inputTokens` are `input_tokens`. A name that we do not know stays as it is."""
    return _BY_SPELLING.get(snake_case(name), name)
