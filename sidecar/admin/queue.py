"""Who is waiting and who is running."""

from policies.scheduler import Scheduler
from sidecar.proxy.tracking import entry, place


def queue_view(scheduler: Scheduler, now_s: float) -> dict[str, list[dict[str, object]]]:
    waiting = [
        entry(job, now_s) | place(position, eta_s) for job, position, eta_s in scheduler.waiting(now_s)
    ]
    running = [entry(job, now_s) | {"backend": job.assignments[0]} for job in scheduler.pool.running()]
    return {"waiting": waiting, "running": running}
