"""A request as the scheduler sees it, and the closed lists of its phases and endings."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Protocol

from policies.length import Length


class ServiceClass(StrEnum):
    """From the highest to the lowest."""

    INTERACTIVE = auto()
    STANDARD = auto()
    BATCH = auto()


class Phase(StrEnum):
    NEW = auto()
    WAITING = auto()
    RUNNING = auto()
    DONE = auto()


class Outcome(StrEnum):
    COMPLETED = auto()
    BACKEND_ERROR = auto()  # the backend answered with an error of its own
    BACKEND_FAILED = auto()  # it was unreachable, fell silent or broke off
    CANCELLED = auto()  # the client left
    INVALID = auto()  # malformed or too large
    QUEUE_FULL = auto()
    WAITED_TOO_LONG = auto()
    SHUT_DOWN = auto()
    INTERNAL_ERROR = auto()


class Progress(Protocol):
    """The driver's live view of a running answer."""

    def produced_tokens(self, now_s: float) -> float: ...


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    # Set by the driver, before it submits the job.
    id: str
    arrival_s: float
    tenant: str = "default"
    service_class: ServiceClass = ServiceClass.STANDARD
    model: str = ""
    lane: str = ""  # jobs in one lane wait for the same slots
    prompt_tokens: int = 0
    answers: int = 1  # 0 for an embedding
    length: Length | None = None
    predicted_tokens: int | None = None  # the forecast median, for people; None if `length` is a stand-in
    progress: Progress | None = None

    # Written by the scheduler alone.
    phase: Phase = Phase.NEW
    size_s: float = 0.0  # expected backend time, fixed at enqueue
    key: float = 0.0  # the policy's; smaller goes first
    started_s: float | None = None  # of the latest attempt
    claims: tuple[str, ...] = ()  # the backends on which the running attempt holds a slot

    def produced_tokens(self, now_s: float) -> float:
        return self.progress.produced_tokens(now_s) if self.progress else 0.0
