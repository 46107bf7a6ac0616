"""Which model queue's first job takes a free slot, given what each backend has warm."""

import math
from collections.abc import Container
from typing import NamedTuple

from policies.endpoints.endpoint import Endpoint
from policies.endpoints.residency import PickContext
from policies.job import CLASS_RANK, Job, WaitReason
from policies.queueing.queues import Queues
from policies.routing.prefill_decode import PrefillDecodeRouter
from policies.routing.router import Route


class Pick(NamedTuple):
    job: Job
    endpoint: Endpoint
    route: Route | None = None  # the job's own, which may split it


class _Kept(NamedTuple):
    until_s: float
    wait_reason: WaitReason


def pick(
    context: PickContext, queues: Queues, pd_router: PrefillDecodeRouter, at_limit: Container[str]
) -> Pick | float | None:
    """A job and its backend; or when to look again, which may be never; or None if a job was set aside."""
    look_at_s, now_s = math.inf, context.now_s
    spoken_for: set[Endpoint] = (
        set()
    )  # or small requests in other model queues would keep a large one out for ever
    for first in sorted(context.firsts.values(), key=lambda job: _precedence(job, context)):
        route = pd_router.route(first, queues.model_queues[first.queue_key].blocked.work_s, now_s)
        if route.blocked_on is not None:
            queues.set_aside(first, route.blocked_on, route.look_at_s)
            return None
        look_at_s = min(look_at_s, route.look_at_s)
        held = None if route.endpoints else WaitReason.NO_ROOM
        for endpoint in route.endpoints:
            if endpoint in spoken_for:
                continue
            claim = _claim_on(endpoint, first, context)
            if isinstance(claim, Job):
                usable = claim.tenant not in at_limit and claim.only_on is None
                if not usable or claim is first or not pd_router.router.may_run(claim, endpoint):
                    return Pick(first, endpoint, route)
                first.wait_reasons |= WaitReason.KEPT_SLOT
                return Pick(claim, endpoint)
            look_at_s, held = min(look_at_s, claim.until_s), claim.wait_reason
        if held and held not in first.wait_reasons:
            first.wait_reasons |= held
        if len(context.firsts) > 1 and not route.endpoints:
            spoken_for.update(pd_router.router.batching(first))
    return look_at_s


def _precedence(first: Job, context: PickContext) -> tuple[float, int, tuple[float, int]]:
    """Between model queues: the promoted, then the longest overdue, then by class, then by key."""
    if first.promoted:
        return -math.inf, 0, first.order
    policy, since_s = context.policy, context.model_queues[first.queue_key].passed_over_since_s
    overdue = policy.keeps_warm and context.now_s - since_s >= policy.config.max_warm_wait_s
    rank = CLASS_RANK[first.service_class] if policy.class_order.has_precedence else 0
    return since_s if overdue else math.inf, rank, first.order


def _claim_on(endpoint: Endpoint, first: Job, context: PickContext) -> Job | _Kept:
    """The job that takes a free slot, or until when the slot is kept."""
    policy, now_s = context.policy, context.now_s
    if (ready_at_s := endpoint.residency.ready_at_s(first, endpoint.running, context)) > now_s:
        return _Kept(ready_at_s, WaitReason.MODEL_TURN)
    if not policy.keeps_warm or endpoint.leases.required:  # another replica would take a slot that we kept
        return first
    claim = endpoint.caches.claim_on_slot(
        first, endpoint.free_slots(first.queue_key), policy, context.costs.of(first.queue_key), now_s
    )
    return claim if isinstance(claim, Job) else _Kept(claim, WaitReason.KEPT_SLOT)
