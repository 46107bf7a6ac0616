"""Which lane's first job takes a free slot, given what each backend has warm."""

import math
from collections.abc import Container

from policies.job import CLASS_RANK, Job
from policies.placement import Host, Placement
from policies.residency import Contest


def choose(contest: Contest, placement: Placement, at_limit: Container[str]) -> tuple[Job, Host] | float:
    """A job and its backend; or else until when a free slot is being kept, which may be infinity."""
    held_until_s = math.inf
    for first in sorted(contest.firsts.values(), key=lambda job: _precedence(job, contest)):
        for host in placement.free_hosts(first.lane):
            claim = _claim_on(host, first, contest)
            if isinstance(claim, Job):
                return first if claim.tenant in at_limit else claim, host
            held_until_s = min(held_until_s, claim)
    return held_until_s


def _precedence(first: Job, contest: Contest) -> tuple[float, int, tuple[float, int]]:
    """Between lanes: the longest overdue, then by class, then by key."""
    policy, since_s = contest.policy, contest.lanes[first.lane].passed_over_since_s
    overdue = policy.keeps_warm and contest.now_s - since_s >= policy.rules.max_warm_wait_s
    rank = CLASS_RANK[first.service_class] if policy.class_order.has_precedence else 0
    return since_s if overdue else math.inf, rank, first.order


def _claim_on(host: Host, first: Job, contest: Contest) -> Job | float:
    """The job that takes a free slot, or until when the slot is kept."""
    policy, now_s = contest.policy, contest.now_s
    if (ready_at_s := host.residency.ready_at_s(first, host.running, contest)) > now_s:
        return ready_at_s
    if not policy.keeps_warm:
        return first
    return host.caches.claim_on_slot(
        first, host.free_slots(first.lane), policy, contest.rates.of(first.lane), now_s
    )
