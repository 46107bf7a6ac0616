"""Model loads, and the likely cause of each. Starts are watched, since records come in another order."""

from dataclasses import dataclass

from policies.bounded import Recent
from policies.job import Job, Outcome
from policies.view import SchedulerView
from sidecar.admin.rows import shown
from sidecar.admin.traffic_views import LoadCause, LoadView
from sidecar.protocols.reading import json_object, positive_count
from sidecar.record import Record

_MAX_MODELS, _MAX_ROWS = 256, 64
_KEPT_S = 300.0  # Ollama's default: a model that was idle for longer would have gone anyway


@dataclass(slots=True)
class _Use:
    variant: str
    at_s: float
    followed_by: str | None = None  # the first other model to be loaded since
    is_abandoned: bool = False  # its load may never have finished


class Loads:
    def __init__(self, scheduler: SchedulerView) -> None:
        self._scheduler = scheduler
        self._last: Recent[tuple[str, str], _Use] = Recent(_MAX_MODELS)  # by backend and model
        self._rows: Recent[tuple[str, LoadCause], LoadView] = Recent(_MAX_ROWS)

    def rows(self) -> list[LoadView]:
        return sorted(self._rows.values(), key=lambda row: -row["loads"])

    def started(self, job: Job, at_s: float) -> None:
        if not (job.queue_key.model and (backend := job.state.backend)):
            return
        model, variant = shown(job.queue_key.model), job.queue_key.variant
        if job.state.loaded_model and self._scheduler.backend(backend).is_loading_for(job):
            self._count(model, variant, self._last.get((backend, model)))
            for (place, _), use in self._last.items():
                if place == backend and at_s < use.at_s + _KEPT_S:
                    use.followed_by = use.followed_by or model
        self._last[backend, model] = _Use(variant, at_s)

    def ended(self, record: Record, at_s: float) -> None:
        job = record.job
        if record.backend and (use := self._last.get((record.backend, shown(job.queue_key.model)))):
            answered = record.outcome is Outcome.COMPLETED or record.first_token_s is not None
            use.at_s, use.is_abandoned = at_s, job.state.loaded_model and not answered

    def _count(self, model: str, variant: str, last: _Use | None) -> None:
        cause = _cause(variant, last)
        row = self._rows[model, cause] = self._rows.get((model, cause)) or {
            "model": model,
            "cause": cause,
            "loads": 0,
            "options": {},
            "max_context_tokens": None,
            "other_model": None,
        }
        row["loads"] += 1
        if last and cause == "other_model":
            row["other_model"] = last.followed_by
        if last and cause == "options":
            old, new = (json_object(each.encode()) or {} for each in (last.variant, variant))
            changed = [name for name in old | new if old.get(name) != new.get(name)]
            row["options"] |= {name: (old.get(name), new.get(name)) for name in changed}
            if "num_ctx" in changed:
                sizes = (old.get("num_ctx"), new.get("num_ctx"), row["max_context_tokens"])
                row["max_context_tokens"] = max(filter(None, map(positive_count, sizes)), default=None)


def _cause(variant: str, last: _Use | None) -> LoadCause:
    if last is None:
        return "cold"
    if last.variant != variant:
        return "options"
    if last.followed_by:
        return "other_model"
    return "cold" if last.is_abandoned else "idle"
