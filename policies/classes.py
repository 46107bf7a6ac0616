"""How service classes share a model queue, and a backend that several model queues compete for."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from policies import precedence
from policies.config import SchedulerConfig
from policies.job import CLASS_RANK, Job, ServiceClass

Earner = TypeVar("Earner")
# The model queues that compete with a job, its own included, each with the classes that could run a job.
Waiting: TypeAlias = Mapping["ClassOrder", Collection[ServiceClass]]


def passes_higher_class(job: Job, waiting: Mapping[Earner, Collection[ServiceClass]]) -> bool:
    return any(
        CLASS_RANK[other] < CLASS_RANK[job.service_class] for each in waiting.values() for other in each
    )


def split_among_others(
    service_class: ServiceClass, seconds: float, waiting: Mapping[Earner, Collection[ServiceClass]]
) -> Iterator[tuple[Earner, ServiceClass, float]]:
    """Each other class has waited for those seconds once, however many model queues it waits in."""
    for other in CLASS_RANK:
        if other is not service_class:
            earners = [earner for earner, classes in waiting.items() if other in classes]
            for earner in earners:
                yield earner, other, seconds / len(earners)


class ClassOrder:
    """Each model queue has one, until nothing waits anywhere. The base ignores classes."""

    has_precedence = False  # a higher class may cost a lower one its loaded model or cached prompt

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config

    def rank(self, first: Job) -> float:
        """Of the class whose first job this is. The smallest goes next, and ties go by key."""
        return precedence.rank(first, by_class=self.has_precedence)

    def has_earned(self, job: Job) -> bool:
        """Whether its class's floor lets it pass the higher classes."""
        return False

    def started(self, job: Job, waiting: Waiting) -> None:
        """The job has a slot, at its forecast size."""

    def corrected(self, job: Job, extra_s: float, waiting: Waiting) -> None:
        """Its attempt is over, and took `extra_s` more than it was charged."""


class Strict(ClassOrder):
    has_precedence = True


@dataclass(slots=True)
class FloorAccount:
    """A class earns time while it waits and others run, and goes first once that covers its next job.

    It pays only for a job that passes a higher class. Any other start shows that it is not starved, and
    clears its account.
    """

    balance_s: float = 0.0

    def covers(self, size_s: float) -> bool:
        return self.balance_s > size_s

    def earn(self, others_s: float, floor: float) -> None:
        self.balance_s += others_s * floor / (1 - floor)

    def started(self, size_s: float, *, passed: bool) -> None:
        self.balance_s = self.balance_s - size_s if passed else 0.0

    def corrected(self, extra_s: float, *, passed: bool) -> None:
        if passed:
            self.balance_s -= extra_s


class Floors(Strict):
    """Strict, but each class has a floor: a share of backend time that higher classes cannot take.

    Within a model queue, a floor passes only the class that has just had a turn, and with one request. So a
    chat never pays for the time that a script has waited behind agents.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._accounts = {service_class: FloorAccount() for service_class in ServiceClass}
        self._on_floor: set[int] = set()  # arrival counts of the running jobs that passed a higher class
        self._last_turn: ServiceClass | None = None  # None if it was a floor's

    def rank(self, first: Job) -> float:
        rank = super().rank(first)
        if self._last_turn and self.has_earned(first):
            return min(rank, CLASS_RANK[self._last_turn] - 0.5)
        return rank

    def has_earned(self, job: Job) -> bool:
        return self._accounts[job.service_class].covers(job.size_s)

    def started(self, job: Job, waiting: Waiting) -> None:
        if passed := passes_higher_class(job, waiting):
            self._on_floor.add(job.state.order[1])
        self._accounts[job.service_class].started(job.size_s, passed=passed)
        self._pay_others(job, job.size_s, waiting)
        passed_here = passed and passes_higher_class(job, {self: waiting.get(self, ())})
        self._last_turn = None if passed_here else job.service_class

    def corrected(self, job: Job, extra_s: float, waiting: Waiting) -> None:
        self._accounts[job.service_class].corrected(extra_s, passed=job.state.order[1] in self._on_floor)
        self._on_floor.discard(job.state.order[1])
        self._pay_others(job, extra_s, waiting)
        if job.state.restarted:  # its slot is for the job that it made way for
            self._last_turn = None

    def _pay_others(self, job: Job, seconds: float, waiting: Waiting) -> None:
        for earner, other, share_s in split_among_others(job.service_class, seconds, waiting):
            assert isinstance(earner, Floors)
            earner._accounts[other].earn(share_s, self.config.classes[other].floor)


class Weighted(ClassOrder):
    """The class that has had the least time for its weight goes next."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._served = dict.fromkeys(ServiceClass, 0.0)

    def rank(self, first: Job) -> float:
        return super().rank(first) + self._served[first.service_class]

    def started(self, job: Job, waiting: Waiting) -> None:
        for idle in self._served.keys() - waiting.get(self, ()):  # an idle class banks nothing
            self._served[idle] = max(self._served[idle], self._served[job.service_class])
        self.corrected(job, job.size_s, waiting)

    def corrected(self, job: Job, extra_s: float, waiting: Waiting) -> None:
        self._served[job.service_class] += extra_s / self.config.classes[job.service_class].weight
