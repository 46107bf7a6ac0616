"""What both engine models take and report, and how they are driven."""

import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

ROUNDING_STEPS = 1e-6  # a token that is due exactly now counts as produced


@dataclass(slots=True, eq=False)
class EngineJob:
    """One attempt at a request, submitted once. Unlike the scheduler's `Job`, it knows its true length."""

    prompt_tokens: int
    output_tokens: int  # 0 for an embedding, which is prefill only
    model: str = ""
    conversation: Hashable | None = None  # jobs of one conversation each extend the one before
    unchanged_tokens: float = math.inf  # of that one's prompt

    # Read only by `BatchingEngine`.
    blocks: Sequence[int] = ()  # a hash for each whole block of the prompt, covering all that precedes it too
    block_tokens: int = 16  # in each of `blocks`
    adapter: str | None = None
    priority: int = 0  # the lowest goes first
    received_tokens: int = 0  # of the prompt, whose KV came from another engine: they take room but no time

    # Written by the engine.
    cached_tokens: int = field(default=0, init=False)
    started_s: float | None = field(default=None, init=False)  # when it was given a slot
    prefilled_s: float | None = field(default=None, init=False)
    ended_s: float | None = field(default=None, init=False)  # finished or cancelled
    final_tokens: int = field(default=0, init=False)  # produced by `ended_s`


class EventKind(enum.Enum):
    PREFILLED = enum.auto()  # the first token is out, if the job has any
    FINISHED = enum.auto()


class Event(NamedTuple):
    at_s: float
    kind: EventKind
    job: EngineJob


class EngineModel(Protocol):
    """What it takes to drive an engine of either kind. `SlotEngine` explains each call."""

    @property
    def next_event_s(self) -> float | None: ...
    def advance(self, now_s: float) -> list[Event]: ...
    def submit(self, job: EngineJob, now_s: float) -> None: ...
    def cancel(self, job: EngineJob, now_s: float) -> None: ...
    def tokens_produced(self, job: EngineJob, now_s: float) -> int: ...
    def next_token_s(self, job: EngineJob, now_s: float) -> float | None: ...
