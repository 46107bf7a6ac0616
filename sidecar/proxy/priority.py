"""Our order, as the integer that an engine's own queue sorts by."""

import asyncio
import math
import time
from datetime import UTC, datetime

from policies.job import CLASS_RANK, Job
from policies.view import BackendView, SchedulerView
from sidecar.engines.base import MIN_CLASS_GAP
from sidecar.fleet.backend import Backend

# vLLM takes an int32, of which each class has a quarter. A finer clock would have to wrap around, and then
# newcomers would pass all that the engine holds. Whole seconds last 17 years either side of the epoch.
_CLASS_STEP_S = 2**32 // len(CLASS_RANK)
_MAX_KEY_S = _CLASS_STEP_S // 2 - 1
_FIRST_CLASS_S = -(2**31) + _CLASS_STEP_S // 2
_EPOCH_S = datetime(2042, 1, 1, tzinfo=UTC).timestamp()
# SGLang stops a running request for a waiting one that is ahead by more than 10.
_LEVELS = 10
_CLASS_STEP_LEVELS = MIN_CLASS_GAP + _LEVELS - 1


def engine_priority(job: Job, backend: Backend, scheduler: SchedulerView) -> int | None:
    """None if the backend is to be given none."""
    direction = backend.settings.priority
    if direction == "none":
        return None
    rank = CLASS_RANK[job.service_class]
    if direction == "higher-first" or backend.engine.preempts_by_priority:
        lateness = rank * _CLASS_STEP_LEVELS + _level(job, scheduler.backend(backend.name))
    else:
        lateness = _FIRST_CLASS_S + rank * _CLASS_STEP_S + _key_s(job, scheduler)
    return lateness if direction == "lower-first" else -lateness


def _key_s(job: Job, scheduler: SchedulerView) -> int:
    """By the wall clock, which replicas share and a restart does not reset. vLLM breaks ties by arrival."""
    if job.state.promoted:
        return -_MAX_KEY_S
    key_s = scheduler.policy.shared_key(job, time.time() - _EPOCH_S - asyncio.get_running_loop().time())
    return 0 if math.isnan(key_s) else round(min(max(key_s, -_MAX_KEY_S), _MAX_KEY_S))


def _level(job: Job, endpoint: BackendView) -> int:
    """Where it stands among the requests of its class that the engine has, itself included."""
    peers = [
        each.state.order
        for each in endpoint.holders(job.queue_key)
        if each.service_class is job.service_class
    ]
    ahead = sum(order < job.state.order for order in peers)
    return int(_LEVELS * (ahead + 0.5) / max(len(peers), ahead + 1))
