"""Runs the scheduler on the event loop: gives it the time, and delivers its decisions."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from typing import Protocol

from policies import events
from policies.decisions import Decision, Start
from policies.endpoints.capacity import Capacity, Condition, Load
from policies.estimates.cost_model import Served
from policies.job import Job
from policies.ordering import Policy
from policies.scheduler import Scheduler
from sidecar.http.watchdog import Watchdog

log = logging.getLogger("headway")

_CLOCK_RESOLUTION_S = 0.002


class Observer(Protocol):
    def after_event(self, moved: Job | None, started: list[Job]) -> None:
        """After each event. `moved` is the job that it was about, which may have given up a claim."""


class Dispatcher:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.observer: Observer | None = None
        self.on_change: Callable[[], None] | None = None
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[Job, Callable[[Decision], None]] = {}
        self._alarm = Watchdog(self._loop, self._tick)

    def submit(self, job: Job, on_decision: Callable[[Decision], None]) -> None:
        """`on_decision` may be called before this returns, and must not call back into the dispatcher."""
        self._listeners[job] = on_decision
        self._deliver(self.scheduler.handle(events.Submit(job), self._loop.time()))

    def start_at_once(self, job: Job, on_decision: Callable[[Decision], None]) -> bool:
        """As `submit`, if the job can start and its size decides nothing."""
        if decisions := self.scheduler.handle(events.TryStart(job), self._loop.time()):
            self._listeners[job] = on_decision
            self._deliver(decisions)
        return bool(decisions)

    def promote(self, job: Job) -> None:
        self._deliver(self.scheduler.handle(events.Promote(job), self._loop.time()))

    def requeue(self, job: Job) -> None:
        self._deliver(self.scheduler.handle(events.Requeue(job), self._loop.time()), job)

    def stopped(self, job: Job, served: Served) -> None:
        self._deliver(self.scheduler.handle(events.Stopped(job, served), self._loop.time()), job)

    def keep_running(self, job: Job) -> None:
        self._deliver(self.scheduler.handle(events.KeepRunning(job), self._loop.time()))

    def finish(self, job: Job, served: Served) -> None:
        self._listeners.pop(job, None)
        self._deliver(self.scheduler.handle(events.Finish(job, served), self._loop.time()), job)

    def set_capacity(self, backend: str, capacity: Capacity) -> None:
        self._deliver(self.scheduler.handle(events.SetCapacity(backend, capacity), self._loop.time()))

    def remove_backend(self, backend: str) -> None:
        self._deliver(self.scheduler.handle(events.RemoveBackend(backend), self._loop.time()))

    def report_load(self, backend: str, load: Load | None) -> None:
        self._deliver(self.scheduler.handle(events.ReportLoad(backend, load), self._loop.time()))

    def first_token(self, job: Job) -> None:
        self._deliver(self.scheduler.handle(events.FirstToken(job), self._loop.time()))

    def prefilled(self, job: Job, *, ok: bool) -> None:
        self._deliver(self.scheduler.handle(events.Prefilled(job, ok=ok), self._loop.time()), job)

    def report_conditions(self, conditions: Mapping[str, Condition]) -> None:
        self._deliver(self.scheduler.handle(events.ReportConditions(conditions), self._loop.time()))

    def observe(self, backend: str, resident: frozenset[str]) -> None:
        self._deliver(self.scheduler.handle(events.ReportResident(backend, resident), self._loop.time()))

    def set_policy(self, policy: Policy) -> None:
        self._deliver(self.scheduler.handle(events.SetPolicy(policy), self._loop.time()))

    def send(self, event: events.Event) -> None:
        self._deliver(self.scheduler.handle(event, self._loop.time()))

    def close(self) -> None:
        self._alarm.close()

    def _tick(self) -> None:
        self._deliver(self.scheduler.handle(events.Tick(), self._loop.time()))

    def _deliver(self, decisions: list[Decision], moved: Job | None = None) -> None:
        started = []
        for decision in decisions:
            self._listeners[decision.job](decision)
            if isinstance(decision, Start):
                started.append(decision.job)
        if (wake_at_s := self.scheduler.wake_at_s) < math.inf:
            self._alarm.set(max(wake_at_s - self._loop.time(), _CLOCK_RESOLUTION_S))
        else:
            self._alarm.clear()
        if self.on_change:
            self.on_change()
        if self.observer:
            try:
                self.observer.after_event(moved, started)
            except Exception:
                self.observer = None
                log.exception("the dashboard's timeline failed, and stays off until a restart")
