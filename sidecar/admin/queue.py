"""Who is waiting and who is running."""

from policies.job import Job
from policies.view import SchedulerView
from sidecar.admin.rows import readable_name
from sidecar.proxy.tracking import entry, place


def queue_view(scheduler: SchedulerView, now_s: float) -> dict[str, list[dict[str, object]]]:
    waiting = [
        _entry(job, now_s) | place(position, eta_s) for job, position, eta_s in scheduler.waiting(now_s)
    ]
    running = [_entry(job, now_s) | {"backend": job.state.backend} for job in scheduler.running()]
    return {"waiting": waiting, "running": running}


def _entry(job: Job, now_s: float) -> dict[str, object]:
    return entry(job, now_s) | {"tenant_name": readable_name(job)}
