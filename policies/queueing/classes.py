"""How service classes share a queue. Each queue has one of these for as long as anything waits in it."""

from collections.abc import Collection

from policies.config import SchedulerConfig
from policies.job import CLASS_RANK, Job, ServiceClass


class ClassOrder:
    """The base ignores classes."""

    has_precedence = False  # a higher class may cost a lower one its loaded model or cached prompt

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config

    def rank(self, first: Job) -> float:
        """Of the class whose first job this is. The smallest goes next, and ties go by key."""
        return 0.0

    def started(self, job: Job, waiting: Collection[ServiceClass]) -> None:
        """The job has a slot, at its forecast size. `waiting` holds the classes with a job able to run."""

    def corrected(self, job: Job, extra_s: float, waiting: Collection[ServiceClass]) -> None:
        """Its attempt is over, and took `extra_s` more than it was charged."""


class Strict(ClassOrder):
    has_precedence = True

    def rank(self, first: Job) -> float:
        return CLASS_RANK[first.service_class]


class Floors(Strict):
    """Strict, but a waiting class earns time while others run, and goes first once it has earned its turn."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._earned_s = dict.fromkeys(ServiceClass, 0.0)
        self._on_floor: set[int] = set()  # arrival counts of the running jobs that passed a higher class

    def rank(self, first: Job) -> float:
        earned = self._earned_s[first.service_class] > first.size_s
        return -1.0 if earned else super().rank(first)

    def started(self, job: Job, waiting: Collection[ServiceClass]) -> None:
        if any(CLASS_RANK[other] < CLASS_RANK[job.service_class] for other in waiting):
            self._on_floor.add(job.order[1])
            self._earned_s[job.service_class] -= job.size_s
        else:
            self._earned_s[job.service_class] = 0.0
        self._pay_others(job, job.size_s, waiting)

    def corrected(self, job: Job, extra_s: float, waiting: Collection[ServiceClass]) -> None:
        if job.order[1] in self._on_floor:
            self._on_floor.remove(job.order[1])
            self._earned_s[job.service_class] -= extra_s
        self._pay_others(job, extra_s, waiting)

    def _pay_others(self, job: Job, seconds: float, waiting: Collection[ServiceClass]) -> None:
        for other in waiting:
            if other is not job.service_class:
                floor = self.config.classes[other].floor
                self._earned_s[other] += seconds * floor / (1 - floor)


class Weighted(ClassOrder):
    """The class that has had the least time for its weight goes next."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config)
        self._served = dict.fromkeys(ServiceClass, 0.0)

    def rank(self, first: Job) -> float:
        return self._served[first.service_class]

    def started(self, job: Job, waiting: Collection[ServiceClass]) -> None:
        for idle in self._served.keys() - waiting:  # an idle class banks nothing
            self._served[idle] = max(self._served[idle], self._served[job.service_class])
        self.corrected(job, job.size_s, waiting)

    def corrected(self, job: Job, extra_s: float, waiting: Collection[ServiceClass]) -> None:
        self._served[job.service_class] += extra_s / self.config.classes[job.service_class].weight
