"""Which lane's first job takes a free slot, given what each backend has warm."""

import math
from collections.abc import Container
from typing import NamedTuple

from policies.disaggregation import Splitter
from policies.host import Host
from policies.job import CLASS_RANK, Hold, Job
from policies.queues import Queues
from policies.residency import Contest
from policies.routing import Route


class Choice(NamedTuple):
    job: Job
    host: Host
    route: Route | None = None  # the job's own, which may split it


class _Kept(NamedTuple):
    until_s: float
    hold: Hold


def choose(
    contest: Contest, queues: Queues, splitter: Splitter, at_limit: Container[str]
) -> Choice | float | None:
    """A job and its backend; or when to look again, which may be never; or None if a job was set aside."""
    look_at_s, now_s = math.inf, contest.now_s
    spoken_for: set[Host] = set()  # or small requests in other lanes would keep a large one out for ever
    for first in sorted(contest.firsts.values(), key=lambda job: _precedence(job, contest)):
        route = splitter.route(first, queues.lanes[first.lane].sidings.work_s, now_s)
        if route.siding is not None:
            queues.set_aside(first, route.siding, route.look_at_s)
            return None
        look_at_s = min(look_at_s, route.look_at_s)
        held = None if route.hosts else Hold.NO_ROOM
        for host in route.hosts:
            if host in spoken_for:
                continue
            claim = _claim_on(host, first, contest)
            if isinstance(claim, Job):
                usable = claim.tenant not in at_limit and claim.only_on is None
                if not usable or claim is first or not splitter.router.may_run(claim, host):
                    return Choice(first, host, route)
                first.holds |= Hold.KEPT_SLOT
                return Choice(claim, host)
            look_at_s, held = min(look_at_s, claim.until_s), claim.hold
        if held and held not in first.holds:
            first.holds |= held
        if len(contest.firsts) > 1 and not route.hosts:
            spoken_for.update(splitter.router.batching(first))
    return look_at_s


def _precedence(first: Job, contest: Contest) -> tuple[float, int, tuple[float, int]]:
    """Between lanes: the promoted, then the longest overdue, then by class, then by key."""
    if first.promoted:
        return -math.inf, 0, first.order
    policy, since_s = contest.policy, contest.lanes[first.lane].passed_over_since_s
    overdue = policy.keeps_warm and contest.now_s - since_s >= policy.rules.max_warm_wait_s
    rank = CLASS_RANK[first.service_class] if policy.class_order.has_precedence else 0
    return since_s if overdue else math.inf, rank, first.order


def _claim_on(host: Host, first: Job, contest: Contest) -> Job | _Kept:
    """The job that takes a free slot, or until when the slot is kept."""
    policy, now_s = contest.policy, contest.now_s
    if (ready_at_s := host.residency.ready_at_s(first, host.running, contest)) > now_s:
        return _Kept(ready_at_s, Hold.MODEL_TURN)
    if not policy.keeps_warm or host.leases.required:  # another replica would take a slot that we kept
        return first
    claim = host.caches.claim_on_slot(
        first, host.free_slots(first.lane), policy, contest.rates.of(first.lane), now_s
    )
    return claim if isinstance(claim, Job) else _Kept(claim, Hold.KEPT_SLOT)
