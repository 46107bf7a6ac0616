"""The one owner of phases and claims. The proxy and the simulator drive the same object.

Each public method that changes anything is an event: it takes the time, and returns the decisions that
follow. After any of them, `wake_at_s` says when to call `tick` if nothing else happens first.
"""

import itertools
import math
from collections.abc import Iterator

from policies import outlook
from policies.admission import Occupancy, TenantLimits
from policies.decisions import Decision, Refuse, Start
from policies.heap import Heap
from policies.job import CLASS_RANK, Job, Outcome, Phase
from policies.lane import Lane
from policies.ordering import Policy
from policies.placement import Capacity, Host, Placement
from policies.rates import Rates, Served
from policies.residency import Contest

_NOTHING = Served(0, 0, whole=False)


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.placement = Placement()
        self.rates = Rates()
        self._lanes: dict[str, Lane] = {}
        self._occupancy = Occupancy(policy.rules)
        self._tenants = TenantLimits()
        self._expiries: Heap[float, Job] = Heap()
        self._arrivals = itertools.count()
        self._held_until_s = math.inf  # a free slot is being kept warm

    # Questions

    @property
    def wake_at_s(self) -> float:
        first = self._expiries.first()
        return min(first[0] if first else math.inf, self._held_until_s)

    @property
    def waiting_count(self) -> int:
        return self._occupancy.count

    def has_waiters(self, lane: str) -> bool:
        return lane in self._lanes

    def starts_at_once(self, job: Job) -> bool:
        """Such a job's size decides nothing, so its forecast can be made after it starts."""
        return self._uncontended_host(job) is not None

    def refusal(self, job: Job, now_s: float) -> Refuse | None:
        """Whether `submit` would turn away a job that has to wait. Needs only the request's headers."""
        return self._rate_refusal(job, now_s) or self._room_refusal(job)

    def waiting(self, now_s: float) -> Iterator[tuple[Job, int, float]]:
        """Each waiting job, its position in its lane from 1, and its expected wait."""
        for name, lane in self._lanes.items():
            in_order = lane.in_order(self.rates.of(name).typical_s)
            waits = outlook.expected_waits(name, in_order, self.placement, self.rates, now_s)
            for position, (job, wait_s) in enumerate(waits, 1):
                yield job, position, wait_s

    # Events

    def submit(self, job: Job, now_s: float) -> list[Decision]:
        if refusal := self._rate_refusal(job, now_s):
            job.phase = Phase.DONE
            return [refusal]
        for each in self.placement.serving(job.lane):
            each.residency.arrived(job)
            each.caches.arrived(job)
            job.cached_tokens = max(job.cached_tokens, each.caches.cached_tokens(job))
        self.resize(job)
        job.order = self.policy.key(job), next(self._arrivals)
        self._tenants.admit(job, now_s)
        if host := self._uncontended_host(job):
            return [self._start(job, host, now_s)]

        no_room, victim = self._room_refusal(job), self._occupancy.victim_for(job)
        self._enqueue(job, now_s)
        decisions = self._dispatch(now_s)
        if job.phase is Phase.WAITING:
            if refusal := no_room or self._deadline_refusal(job, now_s):
                decisions.append(self._refuse(refusal, now_s))
            elif self.waiting_count > self.policy.rules.max_requests and victim:
                decisions.append(self._evict(victim, now_s))
        return decisions

    def resize(self, job: Job) -> None:
        """For a job that started before its forecast was made."""
        job.size_s = self.rates.of(job.lane).seconds(
            job.prompt_tokens - job.cached_tokens, job.expected_tokens
        )

    def make_room(self, newcomer: Job, now_s: float) -> list[Decision]:
        """The driver has no memory left for this job's body. Refuses a flooder's job, if there is one."""
        victim = self._occupancy.victim_for(newcomer)
        return [self._evict(victim, now_s)] if victim else []

    def decline(self, job: Job, now_s: float) -> list[Decision]:
        """Takes back a start. The job keeps its place."""
        self._release(job, _NOTHING, now_s)
        self._enqueue(job, now_s)
        return self._dispatch(now_s)

    def finish(self, job: Job, now_s: float, served: Served = _NOTHING) -> list[Decision]:
        """Ends a job in any phase. Ending it again does nothing."""
        if job.phase in (Phase.NEW, Phase.DONE):
            return []
        self._end(job, served, now_s)
        return self._dispatch(now_s)

    def set_capacity(self, backend: str, capacity: Capacity, now_s: float) -> list[Decision]:
        self.placement.set_capacity(backend, capacity)
        return self._dispatch(now_s)

    def observe(self, backend: str, resident: frozenset[str], now_s: float) -> list[Decision]:
        """The backend has these models in memory. The driver must look often while one is loading."""
        self.placement.hosts[backend].observe(resident, now_s)
        return self._dispatch(now_s)

    def set_policy(self, policy: Policy, now_s: float) -> list[Decision]:
        """Orders the queue afresh. Nobody is dropped, even if the queue is now over its limit."""
        waiting = list(self._expiries)
        for job in waiting:
            self._dequeue(job)
        self.policy, self._occupancy.rules = policy, policy.rules
        for job in waiting:
            job.order = policy.key(job), job.order[1]
            self._enqueue(job, now_s)
        return self._dispatch(now_s)

    def tick(self, now_s: float) -> list[Decision]:
        decisions: list[Decision] = []
        while (first := self._expiries.first()) and first[0] <= now_s:
            job = first[1]
            max_wait_s = self.policy.rules.classes[job.service_class].max_wait_s
            if first[0] < job.arrival_s + max_wait_s:
                outcome, reason = Outcome.DEADLINE_MISSED, "no slot came free in time to meet the deadline"
            else:
                outcome, reason = Outcome.WAITED_TOO_LONG, f"no slot came free within {max_wait_s:g} s"
            decisions.append(self._refuse(self._no(job, outcome, reason), now_s))
        return decisions + self._dispatch(now_s)

    # Choosing

    def _uncontended_host(self, job: Job) -> Host | None:
        if self._lanes or job.tenant in self._tenants.at_limit:
            return None
        hosts = self.placement.free_hosts(job.lane)
        return (
            hosts[0]
            if hosts and hosts[0].residency.is_ready(job.lane) and not hosts[0].caches.holds_slots(job.lane)
            else None
        )

    def _dispatch(self, now_s: float) -> list[Decision]:
        decisions: list[Decision] = []
        self._held_until_s = math.inf
        while self._lanes and (choice := self._choose(now_s)):
            job, host = choice
            self._dequeue(job)
            decisions.append(self._start(job, host, now_s))
        return decisions

    def _choose(self, now_s: float) -> tuple[Job, Host] | None:
        firsts = {
            name: first
            for name, lane in self._lanes.items()
            if (first := lane.first(self._tenants.at_limit, self.rates.of(name).typical_s))
        }
        contest = Contest(self.policy, self.rates, self._lanes, firsts, now_s)
        self._held_until_s = math.inf
        for first in sorted(firsts.values(), key=lambda job: self._precedence(job, now_s)):
            for host in self.placement.free_hosts(first.lane):
                claim = self._claim_on(host, first, contest)
                if isinstance(claim, Job):
                    return claim, host
                self._held_until_s = min(self._held_until_s, claim)
        return None

    def _precedence(self, first: Job, now_s: float) -> tuple[float, int, tuple[float, int]]:
        """Between lanes: the longest overdue, then by class, then by key."""
        since_s = self._lanes[first.lane].passed_over_since_s
        overdue = self.policy.keeps_warm and now_s - since_s >= self.policy.rules.max_warm_wait_s
        rank = CLASS_RANK[first.service_class] if self.policy.class_order.has_precedence else 0
        return since_s if overdue else math.inf, rank, first.order

    def _claim_on(self, host: Host, first: Job, contest: Contest) -> Job | float:
        """The job that takes a free slot, or until when the slot is kept."""
        now_s = contest.now_s
        if (ready_at_s := host.residency.ready_at_s(first, host.running, contest)) > now_s:
            return ready_at_s
        if not self.policy.keeps_warm:
            return first
        speed = self.rates.of(first.lane)
        claim = host.caches.claim_on_slot(first, host.free_slots(first.lane), self.policy, speed, now_s)
        return first if isinstance(claim, Job) and claim.tenant in self._tenants.at_limit else claim

    # Refusing

    def _rate_refusal(self, job: Job, now_s: float) -> Refuse | None:
        wait_s = self._tenants.rate_wait_s(job, now_s)
        return (
            Refuse(job, Outcome.RATE_LIMITED, "this tenant is over its rate limit", wait_s)
            if wait_s > 1e-6
            else None
        )

    def _room_refusal(self, job: Job) -> Refuse | None:
        limit = self.policy.rules.max_requests
        if self._occupancy.over_share(job):
            return self._no(job, Outcome.QUEUE_FULL, "this tenant's share of the queue is full")
        if self.waiting_count >= limit and self._occupancy.victim_for(job) is None:
            return self._no(job, Outcome.QUEUE_FULL, f"the queue is full ({limit} waiting)")
        return None

    def _deadline_refusal(self, job: Job, now_s: float) -> Refuse | None:
        if job.deadline_s is None or not self.policy.refuses_early:
            return None
        wait_s = outlook.wait_behind_s(
            job, self._lanes[job.lane].before(job), self.placement, self.rates, now_s
        )
        if now_s + wait_s <= self._latest_start_s(job):
            return None
        return self._no(
            job, Outcome.DEADLINE_MISSED, f"the deadline cannot be met: the wait is about {wait_s:.1f} s"
        )

    def _latest_start_s(self, job: Job) -> float:
        if job.deadline_s is None:
            return math.inf
        if not self.policy.refuses_early:
            return job.deadline_s
        # Only what would be late even with an unusually short answer is beyond hope.
        tokens = job.prompt_tokens - job.cached_tokens, job.length.low * job.answers
        return job.deadline_s - self.rates.of(job.lane).seconds(*tokens)

    def _evict(self, victim: Job, now_s: float) -> Refuse:
        reason = "the queue is full, and this tenant holds most of it"
        return self._refuse(self._no(victim, Outcome.QUEUE_FULL, reason), now_s)

    def _no(self, job: Job, outcome: Outcome, reason: str) -> Refuse:
        return Refuse(job, outcome, reason, retry_after_s=self.rates.of(job.lane).typical_s)

    def _refuse(self, refusal: Refuse, now_s: float) -> Refuse:
        self._end(refusal.job, _NOTHING, now_s)
        return refusal

    # Changing phase

    def _enqueue(self, job: Job, now_s: float) -> None:
        job.phase = Phase.WAITING
        if job.lane not in self._lanes:
            self._lanes[job.lane] = Lane(self.policy, now_s)
        self._lanes[job.lane].add(job)
        self._occupancy.add(job)
        max_wait_s = self.policy.rules.classes[job.service_class].max_wait_s
        self._expiries.push(job, min(job.arrival_s + max_wait_s, self._latest_start_s(job)))

    def _dequeue(self, job: Job) -> None:
        self._expiries.discard(job)
        self._occupancy.remove(job)
        self._lanes[job.lane].remove(job)
        if not self._lanes[job.lane]:
            del self._lanes[job.lane]

    def _start(self, job: Job, host: Host, now_s: float) -> Start:
        job.phase, job.started_s, job.claims, job.charged_s = Phase.RUNNING, now_s, (host.name,), 0.0
        host.claim(job, now_s)
        self._tenants.claim(job)
        if lane := self._lanes.get(job.lane):
            lane.passed_over_since_s, job.charged_s = now_s, job.size_s
            lane.started(job, self.rates.of(job.lane).typical_s)
        return Start(job)

    def _release(self, job: Job, served: Served, now_s: float) -> None:
        assert job.started_s is not None
        elapsed_s = now_s - job.started_s
        for host in map(self.placement.hosts.__getitem__, job.claims):
            if served.whole:
                loaded = job in host.residency.loaders
                self.rates.learn(job.lane, served, elapsed_s, loaded=loaded, cached=job.cached_tokens > 0)
            if served.output_tokens:
                host.caches.ended(job, served, self.rates.of(job.lane), now_s)
            host.release(job, now_s)
        job.claims = ()
        if lane := self._lanes.get(job.lane):
            lane.corrected(job, elapsed_s - job.charged_s, self.rates.of(job.lane).typical_s)
        if self._tenants.release(job):
            for each in self._lanes.values():
                each.reopen(job.tenant)

    def _end(self, job: Job, served: Served, now_s: float) -> None:
        if job.phase is Phase.WAITING:
            self._dequeue(job)
        else:
            self._release(job, served, now_s)
        job.phase, job.progress = Phase.DONE, None
        self._tenants.settle(job, served.prompt_tokens + served.output_tokens, now_s)
