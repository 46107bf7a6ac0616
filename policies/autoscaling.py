"""How many backends the work in hand calls for: the signal for an autoscaler.

Every request adds its own part, and no other's, so the figures of several replicas can be summed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from policies.endpoints.capacity import Capacity, Load
from policies.job import Job, WaitReason
from policies.queue_key import QueueKey
from policies.view import BackendView, SchedulerView


class EndpointLoad(NamedTuple):
    """A backend as it really is, whatever the scheduler has been told."""

    capacity: Capacity
    load: Load | None


class AutoscalingSignal(NamedTuple):
    queued_s: float  # of one backend's whole time
    backends: float


def measure(
    scheduler: SchedulerView, engines: Mapping[str, EndpointLoad], target_wait_s: float
) -> AutoscalingSignal:
    """The backends that are in use, and enough more to get through the queue within `target_wait_s`."""
    queued, limited = _waiting_by_queue(scheduler)
    backlog = {endpoint.name for queue_key in queued for endpoint in scheduler.serving(queue_key)}

    def places(endpoint: BackendView, queue_key: QueueKey) -> float:
        sharers = scheduler.cost_model(queue_key).sharers
        return _places(endpoint, engines[endpoint.name], queue_key, sharers, is_full=endpoint.name in backlog)

    backends = 0.0
    for endpoint in scheduler.backends():
        used = 0.0
        for queue_key, jobs in _rivals(endpoint, engines[endpoint.name].capacity):
            room = places(endpoint, queue_key)
            used += len(jobs) / room
            for job in jobs[math.ceil(room) :]:  # these wait inside the engine
                queued[job.queue_key].append(job.size_s)
        backends += min(used, 1.0)

    queued_s = 0.0
    for queue_key in queued.keys() | limited.keys():
        room = fmean([places(endpoint, queue_key) for endpoint in scheduler.serving(queue_key)] or [1.0])
        queued_s += (sum(queued[queue_key]) + limited[queue_key]) / room
        # However long a request is, it can use only one place.
        backends += sum(min(size_s, target_wait_s) for size_s in queued[queue_key]) / target_wait_s / room
    return AutoscalingSignal(queued_s, backends)


def _waiting_by_queue(
    scheduler: SchedulerView,
) -> tuple[defaultdict[QueueKey, list[float]], defaultdict[QueueKey, float]]:
    """The sizes that another backend would help; and the sum of those held by their tenant's own limit."""
    queued: defaultdict[QueueKey, list[float]] = defaultdict(list)
    limited: defaultdict[QueueKey, float] = defaultdict(float)
    at_limit: dict[str, bool] = {}
    waiting, paused = scheduler.waiting_and_paused()
    for job in waiting:
        if job.quota.max_running < math.inf and job.tenant not in at_limit:
            at_limit[job.tenant] = WaitReason.TENANT_LIMIT in scheduler.wait_reasons_now(job)
        if at_limit.get(job.tenant):
            limited[job.queue_key] += job.size_s
        else:
            queued[job.queue_key].append(job.size_s)
    for job in paused:
        queued[job.queue_key].append(max(job.size_s - job.state.served_s, job.size_s / 4))
    return queued, limited


def _rivals(endpoint: BackendView, capacity: Capacity) -> Iterator[tuple[QueueKey, list[Job]]]:
    """The running jobs, in groups that share places."""
    groups: dict[QueueKey | None, list[Job]] = {}
    for job in endpoint.running():
        groups.setdefault(job.queue_key if capacity.per_model else None, []).append(job)
    return ((jobs[0].queue_key, jobs) for jobs in groups.values())


def _places(
    endpoint: BackendView, engine: EndpointLoad, queue_key: QueueKey, sharers: float, *, is_full: bool
) -> float:
    """How many requests it runs at once. A batching engine often fills up well short of its limit."""
    capacity, load = engine
    if not capacity.adaptive:
        return capacity.slots_by_queue.get(queue_key, capacity.slots)
    if load and load.waiting:
        return max(load.running, sharers)
    running = max(load.running if load else 0, endpoint.running_count, 1)  # its own count has every replica's
    if is_full:
        return max(running, sharers)
    limit = max(endpoint.slots(queue_key) if endpoint.capacity.adaptive else capacity.slots, running)
    return min(limit, running / load.kv_used) if load and load.kv_used else limit
