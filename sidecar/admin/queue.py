"""Who is waiting and who is running."""

from policies.job import Job
from policies.scheduler import Scheduler
from sidecar.relay.record import milliseconds


def queue_view(scheduler: Scheduler, now_s: float) -> dict[str, list[dict[str, object]]]:
    waiting = [
        _entry(job, now_s) | {"position": position, "eta_ms": milliseconds(eta_s)}
        for job, position, eta_s in scheduler.waiting(now_s)
    ]
    running = [
        _entry(job, job.started_s or now_s) | {"backend": job.claims[0]}
        for job in scheduler.placement.running()
    ]
    return {"waiting": waiting, "running": running}


def _entry(job: Job, waited_until_s: float) -> dict[str, object]:
    return {
        "id": job.id,
        "tenant": job.tenant,
        "class": job.service_class,
        "model": job.model,
        "predicted_tokens": job.predicted_tokens,
        "waited_ms": milliseconds(waited_until_s - job.arrival_s),
    }
