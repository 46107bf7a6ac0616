"""Who is waiting and who is running."""

from policies.view import SchedulerView
from sidecar.proxy.tracking import entry, place


def queue_view(scheduler: SchedulerView, now_s: float) -> dict[str, list[dict[str, object]]]:
    waiting = [
        entry(job, now_s) | place(position, eta_s) for job, position, eta_s in scheduler.waiting(now_s)
    ]
    running = [entry(job, now_s) | {"backend": job.state.backend} for job in scheduler.running()]
    return {"waiting": waiting, "running": running}
