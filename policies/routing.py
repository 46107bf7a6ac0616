"""Which backend a job should have, and whether a busy one is worth waiting for."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from policies import outlook
from policies.batching.batch import LOOK_AGAIN_S
from policies.host import Host
from policies.job import Job, Reason, SplitReason
from policies.ordering import Policy
from policies.placement import Placement
from policies.rates import Rates, Speed
from policies.rules import Routing

_MIN_SAVING_S = 0.05
_PATIENCE_SHARE = 0.5  # of the time to its first-token target
_ADAPTER_LOAD_S = 0.1
_SLOWDOWN = 0.02  # what one more sequence adds to each step, as a share of a lone one


@dataclass(slots=True)
class Route:
    hosts: list[Host]  # those that it should take now, the best first
    siding: Hashable | None = None  # if there are none: what it waits for, while others may pass it
    look_at_s: float = math.inf
    reader: Host | None = None  # reads the prompt for the host
    split_for: SplitReason | None = None


class Router:
    def __init__(self, placement: Placement, rates: Rates, policy: Policy) -> None:
        self._placement, self._rates, self._rules = placement, rates, policy.rules
        self._may_wait = policy.keeps_warm

    def route(
        self,
        job: Job,
        awaited_s: Mapping[Hashable, float],
        now_s: float,
        *,
        receives: bool = False,
        patient: bool = True,
    ) -> Route:
        """`awaited_s` is the work that already waits for each backend, by its name.

        `receives`: another backend would read the prompt. Only a `patient` job waits for a busy one.
        """
        candidates = self._placement.candidates(job)
        free = [
            host
            for host in candidates
            if host.has_room(job, self._rules, now_s, receives=receives) and host.adapters.admits(job)
        ]
        if not free:
            return self._blocked(job, candidates, now_s)
        if len(candidates) == 1:
            return Route(free)
        drawbacks = self._placement.drawbacks(job, candidates)
        if self._rules.routing is Routing.ROUND_ROBIN:
            return Route(sorted(free, key=lambda host: (drawbacks[host], host.last_turn)))
        if self._rules.routing is Routing.LEAST_REQUESTS:
            return Route(sorted(free, key=lambda host: (drawbacks[host], host.running_count, host.last_turn)))
        fewest = min(host.running_count for host in candidates)
        costs_s = {
            host: self._cost_s(job, host, fewest, receives, now_s)
            for host in (candidates if patient and not receives else free)
        }
        free.sort(key=lambda host: (drawbacks[host], costs_s[host], host.running_count, host.last_turn))
        savings_s = {
            host: saving_s
            for host in costs_s
            if (saving_s := costs_s[free[0]] - costs_s[host]) > _MIN_SAVING_S
            and drawbacks[host] <= drawbacks[free[0]]
        }
        return (savings_s and self._wait_for_better(job, free[0], savings_s, awaited_s, now_s)) or Route(free)

    def reason(self, job: Job, host: Host) -> Reason:
        """Ask before the job claims it."""
        if job.only_on is not None and len(job.only_on) == 1:
            return Reason.PINNED
        if len(self._placement.hosts) == 1:
            return Reason.ONLY
        others = [each for each in self._placement.candidates(job) if each is not host]
        if not others:
            return Reason.ONLY
        if self._rules.routing is not Routing.EXPECTED_FINISH:
            return Reason(self._rules.routing.value)
        if (cached := host.cached_tokens(job)) and any(each.cached_tokens(job) < cached for each in others):
            return Reason.PREFIX
        if not _load_s(job, host, self._rates) and any(_load_s(job, each, self._rates) for each in others):
            return Reason.LOADED
        return Reason.SOONEST

    def may_run(self, job: Job, host: Host) -> bool:
        return host in self._placement.candidates(job)

    def batching(self, job: Job) -> list[Host]:
        return [host for host in self._placement.candidates(job) if host.batch]

    def _blocked(self, job: Job, candidates: list[Host], now_s: float) -> Route:
        route = Route([], look_at_s=now_s + LOOK_AGAIN_S if any(h.batch for h in candidates) else math.inf)
        if candidates and not any(host.adapters.admits(job) for host in candidates):
            emptiest = min(candidates, key=lambda host: host.running_count)
            route.look_at_s = emptiest.adapters.ask_for_turn(job, self._rules, now_s)
        if job.only_on is not None or job.adapter is not None or self._placement.contexts_differ:
            eligible = {host for host in candidates if host.adapters.admits(job)}
            if not eligible.issuperset(self._placement.serving(job.lane)):
                route.siding = job.only_on, job.adapter, frozenset(host.name for host in candidates)
        return route

    def _wait_for_better(
        self,
        job: Job,
        free: Host,
        savings_s: Mapping[Host, float],
        awaited_s: Mapping[Hashable, float],
        now_s: float,
    ) -> Route | None:
        """`savings_s` holds the busy backends that would serve it better than the best free one."""
        patience_s = self._rules.max_warm_wait_s
        if free.batch:
            patience_s = min(patience_s, _PATIENCE_SHARE * self._rules.classes[job.service_class].ttft_s)
        until_s = min(job.arrival_s + patience_s, job.set_aside_until_s)
        may_wait = self._may_wait and not self._placement.leases.shared
        if not may_wait or until_s <= now_s or job.deadline_s is not None or job.promoted:
            return None
        best, best_gain_s = None, 0.0
        for host, saving_s in savings_s.items():
            # A full batch is attractive for nothing but its cache.
            if not host.adapters.admits(job) or (
                host.batch and host.cached_tokens(job) <= free.cached_tokens(job)
            ):
                continue
            ahead_s = 0.0 if job.set_aside_until_s < math.inf else awaited_s.get(host.name, 0.0)
            gain_s = saving_s - outlook.next_free_s(host, job.lane, ahead_s, self._speed(job, host), now_s)
            if gain_s > best_gain_s:
                best, best_gain_s = host, gain_s
        return Route([], best.name, min(until_s, now_s + savings_s[best])) if best else None

    def _cost_s(self, job: Job, host: Host, fewest_running: int, receives: bool, now_s: float) -> float:
        """Until it would finish there, if it started now; and the time that it would cost others."""
        cached_tokens, load_s = host.cached_tokens(job), _load_s(job, host, self._rates)
        if (batch := host.batch) is None:
            others_share = (host.slots(job.lane) - max(host.free_slots(job.lane), 1)) / host.slots(job.lane)
            own_s = self._speed(job, host).seconds(job.prompt_tokens - cached_tokens, job.expected_tokens)
            return (load_s + own_s * (1 + others_share)) * host.condition.slowdown
        token_s, s_per_token = batch.pace.best_token_s, batch.prefills.s_per_token
        if token_s == math.inf:
            token_s = self._rates.of(job.lane).cost_s(0, 1)
        decode_s = job.expected_tokens * token_s
        prefill_s = 0.0 if receives else (job.prompt_tokens - cached_tokens) * s_per_token
        shared_s = (prefill_s + decode_s * _SLOWDOWN) * (1 + host.running_count)
        # A second copy of a prefix would push out another, whose owner would then stall a batch in turn.
        spared_s = cached_tokens * s_per_token * (1 if receives else fewest_running)
        return (
            load_s + host.queued_prefill_s(now_s) + decode_s + shared_s
        ) * host.condition.slowdown - spared_s

    def _speed(self, job: Job, host: Host) -> Speed:
        """A backend that has not been tried is taken to be like the rest."""
        return (host.rates if job.lane in host.rates else self._rates).of(job.lane)


def _load_s(job: Job, host: Host, rates: Rates) -> float:
    if not host.residency.is_ready(job.lane):
        return rates.of(job.lane).load_s
    return _ADAPTER_LOAD_S if job.adapter is not None and job.adapter not in host.adapters else 0.0
