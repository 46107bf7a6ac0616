"""Which models fit in a backend's memory together. Few engines say, so it is learned from what they evict."""

import math
from collections.abc import Collection

from policies.bounded import Recent
from policies.queue_key import QueueKey

_MAX_SETS_PER_MODEL = 16


class Fits:
    """A model that has overflowed the memory in a set of some size is not tried again in sets that large.

    So learning costs about one load for each model, and not one for each combination of them.
    """

    def __init__(self) -> None:
        self._together: Recent[QueueKey, Recent[frozenset[QueueKey], None]] = Recent()
        self._overflows_at: Recent[QueueKey, int] = Recent()
        self._most_together = 1

    def expect(self, models: Collection[QueueKey]) -> bool | None:
        """Whether they fit. None if only a try can tell."""
        if len({each.model for each in models}) < len(models):
            return False  # two variants of one model
        if len(models) < 2 or any(seen.issuperset(models) for seen in self._sets_with(next(iter(models)))):
            return True
        if all(self._overflows_at.get(each, math.inf) <= len(models) for each in models):
            return False
        return True if len(models) <= self._most_together else None

    def held(self, models: frozenset[QueueKey]) -> None:
        self._most_together = max(self._most_together, len(models))
        for each in models:
            self._together[each] = sets = self._together.get(each) or Recent(_MAX_SETS_PER_MODEL)
            sets[models] = None

    def overflowed(self, models: frozenset[QueueKey]) -> None:
        for each in models:
            self._overflows_at[each] = min(self._overflows_at.get(each, len(models)), len(models))
            for seen in [seen for seen in self._sets_with(each) if seen >= models]:
                del self._together[each][seen]

    def _sets_with(self, model: QueueKey) -> Collection[frozenset[QueueKey]]:
        return self._together.get(model, ())
