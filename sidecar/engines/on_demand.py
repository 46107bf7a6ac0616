"""What llama-server's router and llama-swap have in common: each model is a server that starts on demand."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from policies.endpoints.capacity import Capacity
from policies.queue_key import QueueKey
from sidecar.engines.model_list import ModelList

AUTO_SLOTS = 4  # llama-server's, when it is given no number; they then share one cache


@dataclass(frozen=True, slots=True)
class Size:
    slots: int = 1  # until more is known, so that the rest wait here and in our order
    context_tokens: int | None = None  # of one slot


def on_demand(capacity: Capacity, model_list: ModelList, sizes: Mapping[str, Size], fixed: bool) -> Capacity:
    """`sizes` has each model that can be started. If `fixed`, all have `capacity.slots`."""
    spelt = model_list.by_spelling(sizes)
    contexts = {name: size.context_tokens for name, size in spelt.items() if size.context_tokens}
    return dataclasses.replace(
        capacity,
        adaptive=False,
        per_model=True,
        keeps_prompts=True,
        slots_by_queue={} if fixed else {QueueKey(name): size.slots for name, size in spelt.items()},
        installed=frozenset(spelt),
        context_tokens={**contexts, **capacity.context_tokens},
    )


def llama_server_size(command: Sequence[str]) -> Size:
    """What a llama-server started with these words will have. It may still cap the context."""
    slots, context_tokens = flag_value(command, "-np", "--parallel"), flag_value(command, "-c", "--ctx-size")
    if slots and context_tokens and {"-kvu", "--kv-unified"}.isdisjoint(command):
        context_tokens //= slots
    return Size(slots or AUTO_SLOTS, flag_value(command, "--kv-unified-per-slot") or context_tokens)


def flag_value(command: Sequence[str], *flags: str) -> int | None:
    """The count after the last of these flags. None where it is 0 or -1, which leave it to the server."""
    values = [value for flag, value in pairwise(command) if flag in flags]
    return (int(values[-1]) or None) if values and values[-1].isdecimal() and len(values[-1]) < 10 else None
