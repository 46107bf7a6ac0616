"""Lets callers look up their own requests, and operators anyone's."""

import asyncio
import itertools
import math
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from policies.job import Job, Phase
from policies.view import SchedulerView
from sidecar.record import milliseconds

_MAX_SHARE_OF_TIME = 0.05  # ranking a long queue is slow, and any number of callers may poll
_SHORT_QUEUE = 200


class InFlight(NamedTuple):
    job: Job
    cancel: Callable[[], bool]  # False if it is too late


class Tracker:
    def __init__(self, scheduler: SchedulerView) -> None:
        self.in_flight: dict[str, InFlight] = {}  # by key
        self._scheduler = scheduler
        self._key_prefix = secrets.token_hex(4)  # a key from before a restart must name nobody
        self._key_numbers = itertools.count(1)
        self._jobs: dict[tuple[str, str], dict[Job, None]] = {}  # a client may use one id twice
        self._places: dict[Job, tuple[int, float]] = {}
        self._fresh_until_s = -math.inf

    def new_key(self) -> str:
        return f"{self._key_prefix}-{next(self._key_numbers)}"

    def add(self, owner: str, job: Job, cancel: Callable[[], bool]) -> None:
        self.in_flight[job.key] = InFlight(job, cancel)
        self._jobs.setdefault((owner, job.id), {})[job] = None

    def remove(self, owner: str, job: Job) -> None:
        self.in_flight.pop(job.key, None)
        namesakes = self._jobs.get((owner, job.id), {})
        namesakes.pop(job, None)
        if not namesakes:
            self._jobs.pop((owner, job.id), None)

    def look_up(self, owner: str, request_id: str) -> dict[str, object] | None:
        newest_first = reversed(self._jobs.get((owner, request_id), {}))
        job = next((each for each in newest_first if each.state.phase is not Phase.DONE), None)
        if job is None:
            return None
        now_s = asyncio.get_running_loop().time()
        if job.state.phase is Phase.RUNNING:
            return entry(job, now_s) | {"state": "running"}
        return entry(job, now_s) | {"state": job.state.phase} | place(*self._place(job, now_s))

    def _place(self, job: Job, now_s: float) -> tuple[int, float]:
        if now_s >= self._fresh_until_s or (job not in self._places and len(self._places) < _SHORT_QUEUE):
            began_s = time.process_time()
            self._places = {
                each: (position, wait_s) for each, position, wait_s in self._scheduler.waiting(now_s)
            }
            self._fresh_until_s = now_s + (time.process_time() - began_s) / _MAX_SHARE_OF_TIME
        # Until the next ranking, a newcomer to a long queue is taken to be last.
        return self._places.get(job) or max(self._places.values())


def place(position: int, wait_s: float) -> dict[str, object]:
    """No wait can be expected while every backend that could serve it is draining."""
    return {"position": position, "eta_ms": milliseconds(wait_s) if math.isfinite(wait_s) else None}


def entry(job: Job, now_s: float) -> dict[str, object]:
    waited_until_s = (
        job.state.started_s if job.state.phase is Phase.RUNNING and job.state.started_s is not None else now_s
    )
    return {
        "id": job.id,
        "tenant": job.tenant,
        "class": job.service_class,
        "model": job.model,
        "predicted_tokens": job.predicted_tokens,
        "pauses": job.state.pauses,
        "waited_ms": milliseconds(waited_until_s - job.arrival_s - job.state.served_s),
    }
