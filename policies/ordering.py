"""Who goes first. A policy gives each job one key, once, so a heap can hold the queue."""

from abc import ABC, abstractmethod

from policies.job import Job
from policies.rules import Rules


class Policy(ABC):
    """Subclass this and name it as `--policy module:Class`."""

    uses_size = True  # False saves the cost of forecasting

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    @abstractmethod
    def key(self, job: Job) -> float:
        """Smaller goes first; ties go by arrival."""


class Fifo(Policy):
    """What the backend does by itself. Short requests wait behind long ones."""

    uses_size = False

    def key(self, job: Job) -> float:
        return job.arrival_s


class ShortestFirst(Policy):
    """The lowest mean wait. A long request starves for as long as shorter ones keep coming."""

    def key(self, job: Job) -> float:
        return job.size_s


class Aging(Policy):
    """Nobody is overtaken by anyone who arrives `stretch x size` later."""

    def key(self, job: Job) -> float:
        return job.arrival_s + self.rules.stretch * job.size_s


POLICIES: dict[str, type[Policy]] = {"fifo": Fifo, "sjf": ShortestFirst, "aging": Aging, "fair": Aging}
