"""Whether a model queue is an agent's, whose next request comes moments after each answer."""

import math
from dataclasses import dataclass

from policies.job import Job

_DECAY = 0.9  # for each request
_MIN_FOLLOWING_SHARE = 0.8
_GAP_MARGIN, _MIN_KEEP_S = 3.0, 0.5


@dataclass(slots=True)
class Habit:
    last_job: Job
    idle_since_s: float | None = None
    gap_s: float = 0.0  # the latest that was shorter than a load
    requests: float = 0.0
    following: float = 0.0  # the requests that came after such a gap

    def arrived(self, job: Job, load_s: float) -> None:
        """Independent clients leave short gaps too, by chance. But they also overlap, and leave long ones."""
        self.requests, self.following = self.requests * _DECAY + 1, self.following * _DECAY
        if self.idle_since_s is not None and (gap_s := job.arrival_s - self.idle_since_s) < load_s:
            self.gap_s, self.following = gap_s, self.following + 1
        self.idle_since_s = None

    def expected_until_s(self, load_s: float) -> float:
        """For how long the next request is worth waiting for."""
        if self.idle_since_s is None or self.following <= _MIN_FOLLOWING_SHARE * self.requests:
            return -math.inf
        return self.idle_since_s + min(max(_GAP_MARGIN * self.gap_s, _MIN_KEEP_S), load_s)
