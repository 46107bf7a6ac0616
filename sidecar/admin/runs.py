"""The live runs, and why one is held. Any long prompt begins a run, so most that are remembered are not."""

import math
from itertools import islice
from typing import get_args

from policies.job import Job, Phase, ServiceClass
from policies.run import Run
from policies.view import SchedulerView
from sidecar.admin.rows import running_s, shown
from sidecar.admin.views import RunState, RunsView, RunView
from sidecar.record import milliseconds

_MAX_ROWS = 100
_LATELY_S = 300.0


class LiveRuns:
    def __init__(self, scheduler: SchedulerView) -> None:
        self._scheduler = scheduler
        self._expected: set[Run] = set()
        self._looked_s = -math.inf

    def view(self, now_s: float) -> RunsView:
        by_state = self.by_state(now_s)
        listed = ((run, state) for state, runs in by_state.items() for run in _in_order(runs))
        return {
            "counts": {state: len(runs) for state, runs in by_state.items()},
            "runs": [self._row(run, state, now_s) for run, state in islice(listed, _MAX_ROWS)],
        }

    def by_state(self, now_s: float) -> dict[RunState, list[Run]]:
        scheduler, steps = self._scheduler, self._scheduler.steps()
        found: dict[RunState, list[Run]] = {state: [] for state in get_args(RunState)}
        for run, job in steps.items():
            if job.state.phase is Phase.WAITING and scheduler.is_held(job):
                found["held"].append(run)
            elif run.steps or job.service_class is ServiceClass.AGENT:
                found["running" if job.state.phase is Phase.RUNNING else "waiting"].append(run)
        # A claim begins only when a step ends, so few runs need to be asked about.
        fresh = [run for run in scheduler.runs() if run.ended_s >= self._looked_s]
        self._expected = {run for run in (*self._expected, *fresh) if scheduler.is_expected_back(run, now_s)}
        self._looked_s, since_s = now_s, now_s - _LATELY_S
        lately = [run for run in scheduler.runs() if run.steps > 1 and run.ended_s > since_s]
        for run in self._expected.union(lately).difference(steps):
            found["in_tool" if run.called_tool or run in self._expected else "away"].append(run)
        return found

    def _row(self, run: Run, state: RunState, now_s: float) -> RunView:
        job = self._scheduler.steps().get(run)
        served_s = running_s(job, now_s) if job else 0.0
        waited_s = now_s - job.arrival_s - served_s if job else 0.0
        return {
            "number": run.number,
            "tenant": shown(run.tenant),
            "tenant_name": shown(run.tenant_name or run.tenant),
            "class": ServiceClass(run.service_class),
            "model": shown(run.model),
            "backend": (job.state.backend if job else None) or run.backend,
            "state": state,
            "key": job.key if job else None,
            "steps": run.steps,
            "waited_ms": milliseconds(run.waited_s + waited_s),
            "served_ms": milliseconds(run.served_s + served_s),
            "prompt_tokens": job.prompt_tokens if job else round(run.tokens),
            "cached_share": run.cached_tokens / run.prompt_tokens if run.prompt_tokens else None,
            "why_held": why_held(job, self._scheduler) if job and state == "held" else None,
        }


def why_held(job: Job, scheduler: SchedulerView) -> str:
    if all(each.capacity.caches_in_slots for each in scheduler.serving(job.queue_key)):
        why = "it would take a slot that has an active run's prompt cached"
    else:
        why = f"its {job.prompt_tokens:,} tokens do not fit in the cache beside the active runs' prompts"
    return f"It is held, since {why}."


def _in_order(runs: list[Run]) -> list[Run]:
    """The newest first, so that rows keep their places; but what may be a one-off request goes last."""
    return sorted(runs, key=lambda run: -run.number if run.steps else run.number)
