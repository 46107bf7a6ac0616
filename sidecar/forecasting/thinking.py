"""Whether a model thinks when a request does not say: as its engine declares, until its answers show."""

from collections.abc import Hashable

from policies.bounded import Recent
from policies.job import Job
from predictor import Prompt
from sidecar.fleet.fleet import Fleet
from sidecar.protocols import Json

_MAX_LEAD = 3  # of one kind of answer over the other, so that a change on the server soon shows
_MAX_TENANTS = 256
_TO_OVERRULE = 2  # tenants more who have seen the opposite; a prompt alone can turn thinking on or off
_OWN_TEMPLATE_FIELDS = ("raw", "template", "suffix")


class Habit:
    """What one model does on one route."""

    def __init__(self, is_declared: bool) -> None:
        self._is_declared = self._thinks_for_most = is_declared
        self._leads: Recent[str, int] = Recent(_MAX_TENANTS)  # answers that thought, less those that did not

    def thinks_for(self, tenant: str) -> bool:
        lead = self._leads.get(tenant)
        return lead > 0 if lead else self._thinks_for_most

    def observe(self, tenant: str, *, thought: bool) -> None:
        before = self._leads.get(tenant, 0)
        self._leads[tenant] = lead = min(max(before + (1 if thought else -1), -_MAX_LEAD), _MAX_LEAD)
        if not (before and lead):  # it has taken a side, or left one
            votes = sum((each > 0) - (each < 0) for each in self._leads.values())
            self._thinks_for_most = votes > 0 if abs(votes) >= _TO_OVERRULE else self._is_declared


class ThinkingHabits:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._habits: Recent[Hashable, Habit] = Recent()

    def habit_of(self, job: Job, path: str, body: Json, prompt: Prompt) -> Habit | None:
        """None if the request decides for itself, or goes past the template's opening of an answer."""
        if prompt.thinking is not None or not prompt.turns or prompt.turns[-1].role == "assistant":
            return None
        if any(map(body.get, _OWN_TEMPLATE_FIELDS)):
            return None
        is_declared = self._fleet.thinks_unasked(job.model, path)
        # A grammar can leave no room for thinking. A new declaration means a new model under the old name.
        key = self._fleet.model_name(job), path, prompt.json_output, is_declared
        habit = self._habits[key] = self._habits.get(key) or Habit(is_declared)  # so one in use is kept
        return habit
