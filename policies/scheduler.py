"""The one owner of phases and claims. The proxy and the simulator drive the same object.

Each method is an event: it takes the time, and returns the decisions that follow. After any of them,
`wake_at_s` says when to call `tick` if nothing else happens first.
"""

import math
from collections.abc import Iterator

from policies.decisions import Decision, Refuse, Start
from policies.heap import Heap
from policies.job import Job, Outcome, Phase
from policies.length import default_length
from policies.ordering import Policy
from policies.placement import Capacity, Host, Placement
from policies.rates import Rates, Served

_UNFORECAST = default_length()


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.placement = Placement()
        self.rates = Rates()
        self._lanes: dict[str, Heap[Job]] = {}
        self._expiries: Heap[Job] = Heap()

    @property
    def wake_at_s(self) -> float:
        first = self._expiries.first()
        return first[0] if first else math.inf

    @property
    def waiting_count(self) -> int:
        return len(self._expiries)

    def has_waiters(self, lane: str) -> bool:
        return lane in self._lanes

    def starts_at_once(self, job: Job) -> bool:
        """Such a job's size decides nothing, so its forecast can be made after it starts."""
        return job.lane not in self._lanes and self.placement.free_host(job.lane) is not None

    def refusal(self, job: Job) -> Refuse | None:
        """What `submit` would say to a job that has to wait. Needs only the request's headers."""
        limit = self.policy.rules.max_requests
        if self.waiting_count < limit:
            return None
        return Refuse(job, Outcome.QUEUE_FULL, f"the queue is full ({limit} waiting)", self._turnover_s())

    def submit(self, job: Job, now_s: float) -> list[Decision]:
        self.resize(job)
        job.key = self.policy.key(job)
        if job.lane not in self._lanes and (host := self.placement.free_host(job.lane)):
            return [self._start(job, host, now_s)]
        if refusal := self.refusal(job):
            job.phase = Phase.DONE
            return [refusal]
        self._enqueue(job)
        return []

    def resize(self, job: Job) -> None:
        """For a job that started before its forecast was made."""
        output_tokens = (job.length or _UNFORECAST).mean * job.answers
        job.size_s = self.rates.of(job.lane).seconds(job.prompt_tokens, output_tokens)

    def decline(self, job: Job, now_s: float) -> list[Decision]:
        """Takes back a start. The job keeps its place."""
        self._release(job)
        self._enqueue(job)
        return self._dispatch(now_s)

    def finish(self, job: Job, now_s: float, served: Served | None = None) -> list[Decision]:
        """Ends a job in any phase; ending it again does nothing. Pass `served` for a whole answer only."""
        phase, job.phase = job.phase, Phase.DONE
        if phase is Phase.WAITING:
            self._dequeue(job)
        elif phase is Phase.RUNNING:
            if served and job.started_s is not None:
                self.rates.learn(job.lane, served, now_s - job.started_s)
            self._release(job)
        return self._dispatch(now_s)

    def set_capacity(self, backend: str, capacity: Capacity, now_s: float) -> list[Decision]:
        self.placement.set_capacity(backend, capacity)
        return self._dispatch(now_s)

    def tick(self, now_s: float) -> list[Decision]:
        decisions: list[Decision] = []
        while (first := self._expiries.first()) and first[0] <= now_s:
            job = first[1]
            self._dequeue(job)
            job.phase = Phase.DONE
            reason = f"no slot came free within {first[0] - job.arrival_s:g} s"
            decisions.append(Refuse(job, Outcome.WAITED_TOO_LONG, reason, self._turnover_s()))
        return decisions

    def waiting(self, now_s: float) -> Iterator[tuple[Job, int, float]]:
        """Each waiting job, its position in its lane from 1, and its expected wait if nobody else comes."""
        for lane, jobs in self._lanes.items():
            running = [job for host in self.placement.usable for job in host.rivals(lane)]
            ahead_s, slots = sum(self._remaining_s(job, now_s) for job in running), self.placement.slots(lane)
            for position, job in enumerate(sorted(jobs, key=lambda job: job.key), 1):
                yield job, position, ahead_s / slots
                ahead_s += job.size_s

    def _remaining_s(self, job: Job, now_s: float) -> float:
        if tokens := job.produced_tokens(now_s):
            return self.rates.of(job.lane).seconds(0, (job.length or _UNFORECAST).remaining(tokens))
        return max(job.size_s - (now_s - (job.started_s or now_s)), job.size_s / 4)

    def _turnover_s(self) -> float:
        return min((job.size_s for job in self.placement.running()), default=1.0)

    def _dispatch(self, now_s: float) -> list[Decision]:
        decisions: list[Decision] = []
        while self._lanes:
            choices = [
                (first, host)
                for lane, jobs in self._lanes.items()
                if (host := self.placement.free_host(lane)) and (first := jobs.first())
            ]
            if not choices:
                break
            (_, job), host = min(choices, key=lambda choice: choice[0][0])
            self._dequeue(job)
            decisions.append(self._start(job, host, now_s))
        return decisions

    def _start(self, job: Job, host: Host, now_s: float) -> Start:
        job.phase, job.started_s, job.claims = Phase.RUNNING, now_s, (host.name,)
        host.claim(job)
        return Start(job)

    def _release(self, job: Job) -> None:
        for name in job.claims:
            self.placement.hosts[name].release(job)
        job.claims = ()

    def _enqueue(self, job: Job) -> None:
        job.phase = Phase.WAITING
        self._lanes.setdefault(job.lane, Heap()).push(job, job.key)
        self._expiries.push(job, job.arrival_s + self.policy.rules.classes[job.service_class].max_wait_s)

    def _dequeue(self, job: Job) -> None:
        self._expiries.discard(job)
        self._lanes[job.lane].discard(job)
        if not self._lanes[job.lane]:
            del self._lanes[job.lane]
