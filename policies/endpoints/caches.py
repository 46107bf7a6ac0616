"""Long prompts that a backend still has cached, and when to keep a slot for their next step.

An engine that caches one prompt in each slot must read an agent's whole conversation again if anyone
else runs in between. So a session that comes back sooner than that would take keeps its slot, until
whoever is first in line has waited as long as the eviction and their own run would take together.
"""

import math
from collections.abc import Container, Hashable
from dataclasses import dataclass

from policies.bounded import Recent
from policies.estimates.cost_model import CostModel, Served
from policies.job import Job, Phase, Wait, WaitReason
from policies.ordering import Policy
from policies.queue_key import QueueKey

LONG_PROMPT_TOKENS = 512
_MAX_SESSIONS = 4096
_MAX_MISSES = 2  # its prompts do not extend one another after all, as when each begins with a nonce
_GAP_MARGIN, _MIN_KEEP_S = 3.0, 0.5


@dataclass(slots=True, eq=False)
class _Session:
    last_job: Job
    tokens: float = 0.0
    ended_s: float = 0.0
    warm_since_s: float = 0.0
    gap_s: float = math.inf  # from an answer's end to the next request
    misses: int = 0
    next_job: Job | None = None


class PromptCaches:
    def __init__(self) -> None:
        self.in_slots = False  # True if each slot holds one prompt; False if the engine keeps many
        self._sessions: Recent[Hashable, _Session] = Recent(_MAX_SESSIONS)
        # By model queue: whose prompt is in a free slot, oldest first.
        self._idle: dict[QueueKey, list[_Session]] = {}

    def holds_slots(self, queue_key: QueueKey) -> bool:
        return queue_key in self._idle

    def cached_tokens(self, job: Job) -> int:
        session = self._session_of(job)
        if (
            session is None
            or session.misses >= _MAX_MISSES
            or job.prompt_tokens < session.last_job.prompt_tokens
        ):
            return 0
        if self.in_slots and session not in self._idle.get(job.queue_key, ()):
            return 0
        return int(min(session.tokens, job.prompt_tokens))

    def arrived(self, job: Job) -> None:
        session = self._session_of(job)
        if session and (session.next_job is None or session.next_job.state.phase is Phase.DONE):
            session.next_job, session.gap_s = job, job.arrival_s - session.ended_s

    def started(self, job: Job, free_slots: int) -> None:
        """`free_slots` counts those left after it."""
        if idle := self._idle.pop(job.queue_key, None):
            others = [session for session in idle if session is not self._session_of(job)]
            if kept := others[max(len(others) - free_slots, 0) :]:
                self._idle[job.queue_key] = kept

    def ended(self, job: Job, served: Served, cost: CostModel, now_s: float) -> None:
        if job.session is None or job.prompt_tokens < LONG_PROMPT_TOKENS or not job.answers:
            return
        session = self._sessions[job.queue_key, job.session] = self._session_of(job) or _Session(job)
        if not job.cached_tokens:
            session.warm_since_s = now_s
        elif served.prefill_s is not None:
            saved_s = cost.seconds(job.prompt_tokens, 0) - served.prefill_s
            session.misses = 0 if saved_s > cost.seconds(job.cached_tokens, 0) / 4 else session.misses + 1
        session.last_job, session.next_job = job, None
        session.tokens, session.ended_s = job.prompt_tokens + served.output_tokens, now_s
        if self.in_slots and session not in (idle := self._idle.setdefault(job.queue_key, [])):
            idle.append(session)

    def unloaded_all_but(self, loaded: Container[QueueKey]) -> None:
        self._idle = {queue_key: idle for queue_key, idle in self._idle.items() if queue_key in loaded}

    def taker_of_slot(
        self, first: Job, most_urgent: Job, free_slots: int, policy: Policy, cost: CostModel, now_s: float
    ) -> Job | Wait:
        """Who gets a free slot: `first`, a session's next step, or nobody for a while."""
        idle = self._idle.get(first.queue_key, [])
        if len(idle) < free_slots or self._session_of(first) in idle:
            return first
        kept_until_s = []
        for session in idle:
            eviction_s = cost.seconds(session.tokens, 0)
            patience_s = min(eviction_s + first.size_s, policy.config.max_warm_wait_s)
            until_s = max(first.arrival_s, session.warm_since_s) + patience_s
            step = session.next_job
            if (
                until_s <= now_s
                or session.misses >= _MAX_MISSES
                or policy.outranks(most_urgent, step or session.last_job)
            ):
                continue
            if step and step.state.phase is Phase.WAITING and self.cached_tokens(step):
                return step
            if step is None and session.gap_s < eviction_s:
                keep_s = max(_GAP_MARGIN * session.gap_s, _MIN_KEEP_S)
                expected_s = session.ended_s + min(keep_s, eviction_s, policy.config.max_warm_wait_s)
                if expected_s > now_s:
                    kept_until_s.append(min(until_s, expected_s))
        return Wait(min(kept_until_s), WaitReason.KEPT_SLOT) if len(kept_until_s) >= free_slots else first

    def _session_of(self, job: Job) -> _Session | None:
        return None if job.session is None else self._sessions.get((job.queue_key, job.session))
