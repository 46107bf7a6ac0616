"""Where a job can run: each backend's slots, and who holds them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from policies.job import Job


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the driver knows of one backend."""

    slots: int
    per_lane: bool = False  # each lane has slots of its own, as each model has on Ollama
    lane_slots: Mapping[str, int] = field(default_factory=dict)  # lanes that differ from `slots`
    healthy: bool = True


class Host:
    """One backend and the jobs that it is running."""

    def __init__(self, name: str, capacity: Capacity) -> None:
        self.name = name
        self.capacity = capacity
        self.running: dict[str, dict[Job, None]] = {}  # by lane
        self.running_count = 0

    def slots(self, lane: str) -> int:
        return self.capacity.lane_slots.get(lane, self.capacity.slots)

    def used(self, lane: str) -> int:
        return len(self.running.get(lane, ())) if self.capacity.per_lane else self.running_count

    def rivals(self, lane: str) -> Iterator[Job]:
        """The running jobs that hold slots which this lane could use."""
        for other, jobs in self.running.items():
            if other == lane or not self.capacity.per_lane:
                yield from jobs

    def claim(self, job: Job) -> None:
        self.running.setdefault(job.lane, {})[job] = None
        self.running_count += 1

    def release(self, job: Job) -> None:
        del self.running[job.lane][job]
        self.running_count -= 1
        if not self.running[job.lane]:
            del self.running[job.lane]


class Placement:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.usable: list[Host] = []

    def set_capacity(self, name: str, capacity: Capacity) -> None:
        self.hosts.setdefault(name, Host(name, capacity)).capacity = capacity
        # With none healthy we still try: the client gets the real cause, and recovery shows at once.
        everyone = list(self.hosts.values())
        self.usable = [host for host in everyone if host.capacity.healthy] or everyone

    def free_host(self, lane: str) -> Host | None:
        """The least busy backend with a slot for this lane."""
        best, least_load = None, 1.0
        for host in self.usable:
            if (load := host.used(lane) / host.slots(lane)) < least_load:
                best, least_load = host, load
        return best

    def slots(self, lane: str) -> int:
        return sum(host.slots(lane) for host in self.usable)

    def running(self) -> Iterator[Job]:
        for host in self.hosts.values():
            for jobs in host.running.values():
                yield from jobs
