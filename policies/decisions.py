"""What the scheduler tells its driver to do."""

from dataclasses import dataclass
from typing import TypeAlias

from policies.job import Interruption, Job, Outcome


@dataclass(slots=True)
class Start:
    """Begin an attempt. The driver may take it back with `Requeue`."""

    job: Job
    backend: str


@dataclass(slots=True)
class Stop:
    """End the running attempt if that can be done safely, and answer `Stopped` or `KeepRunning`."""

    job: Job
    how: Interruption


@dataclass(slots=True)
class Refuse:
    """The job is over, and never ran. `reason` is for its client."""

    job: Job
    outcome: Outcome
    reason: str
    retry_after_s: float


Decision: TypeAlias = Start | Stop | Refuse
