"""One request, as the dashboard lists it."""

import math
from typing import Literal

from policies.job import Job, Outcome, Phase
from sidecar.admin.views import FinishedRequest, LiveRequest, Named
from sidecar.record import Record, milliseconds

REFUSALS = frozenset(
    {Outcome.QUEUE_FULL, Outcome.RATE_LIMITED, Outcome.WAITED_TOO_LONG, Outcome.DEADLINE_MISSED}
)
_MAX_NAME_CHARS = 200


def shown(name: str) -> str:
    """A client's text, at a bounded size and fit for JSON."""
    name = name[:_MAX_NAME_CHARS]
    return name if name.isascii() else name.encode(errors="replace").decode()


def readable_name(job: Job) -> str:
    """It may be a person's, so it is for the admin API alone: not for metrics, the log or Redis."""
    return shown(job.tenant_name or job.tenant)


def named(job: Job) -> Named:
    return {
        "key": job.key,
        "id": job.id,
        "tenant": shown(job.tenant),
        "tenant_name": readable_name(job),
        "class": job.service_class,
        "model": shown(job.model),
    }


def running_s(job: Job, now_s: float) -> float:
    state = job.state
    if state.phase is Phase.RUNNING and state.started_s is not None:
        return state.served_s + now_s - state.started_s
    return state.served_s


def live_row(job: Job, now_s: float, position: int | None = None, wait_s: float = math.inf) -> LiveRequest:
    state: Literal["waiting", "running", "paused"] = (
        "paused" if job.state.phase is Phase.PAUSED else "waiting"
    )
    served_s, produced_tokens = running_s(job, now_s), 0.0
    if job.state.started_s is not None:
        produced_tokens = max(job.progress.tokens, job.state.resumed_tokens - job.prompt_tokens)
        if job.state.phase is Phase.RUNNING:
            state = "running"
    return {
        **named(job),
        "state": state,
        "prompt_tokens": job.prompt_tokens,
        "predicted_tokens": job.predicted_tokens,
        "produced_tokens": round(produced_tokens),
        "position": position,
        "eta_ms": milliseconds(wait_s) if wait_s < math.inf else None,
        "waited_ms": milliseconds(now_s - job.arrival_s - served_s),
        "running_ms": milliseconds(served_s),
        "backend": job.state.backend,
        "pauses": job.state.pauses,
        "promoted": job.state.promoted,
        "run": job.state.run.number if job.state.run else None,
    }


def finished_row(job: Job, record: Record, at_s: float) -> FinishedRequest:
    return {
        **named(job),
        "ended_at_s": at_s,
        "outcome": record.outcome,
        "status": record.status,
        "backend": record.backend,
        "waited_ms": milliseconds(record.queue_s),
        "first_token_ms": None if record.first_token_s is None else milliseconds(record.first_token_s),
        "total_ms": milliseconds(record.total_s),
        "prompt_tokens": record.prompt_tokens,
        "predicted_tokens": record.predicted_tokens,
        "output_tokens": record.output_tokens,
        "pauses": record.pauses,
        "met_targets": record.met_targets,
        "run": record.run,
    }
