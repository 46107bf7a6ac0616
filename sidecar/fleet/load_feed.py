"""Scrapes a batching engine's load for the scheduler: often while it works, seldom while it cannot."""

import asyncio
import logging
from collections.abc import Callable

from policies import events
from policies.endpoints.capacity import Load
from sidecar.dispatcher import Dispatcher
from sidecar.fleet.backend import Backend
from sidecar.fleet.waiting import wait_at_most

log = logging.getLogger("headway")

_IDLE_INTERVAL_S, _MAX_RETRY_S = 2.0, 30.0
_SCRAPE_TIMEOUT_S = 2.0


class LoadFeed:
    def __init__(self, backend: Backend, dispatcher: Dispatcher, publish: Callable[[], None]) -> None:
        self._backend = backend
        self._dispatcher = dispatcher
        self._publish = publish
        self._has_work = asyncio.Event()
        self._retry_s = 0.0
        self._in_outage = False
        self._good_since_s: float | None = None

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> None:
        backend, scheduler = self._backend, self._dispatcher.view
        while True:
            self._has_work.clear()
            if backend.is_up and backend.engine.has_metrics and backend.capacity().adaptive:
                await self._scrape()
            else:
                self._retry_s = 0.0
                self._report(None)
            await asyncio.sleep(self._retry_s or backend.timings.busy_scrape_s)
            load = backend.load
            if not (scheduler.backend(backend.name).running_count or (load and load.running + load.waiting)):
                await wait_at_most(self._has_work, _IDLE_INTERVAL_S)

    async def _scrape(self) -> None:
        backend, engine = self._backend, self._backend.engine
        try:
            async with asyncio.timeout(_SCRAPE_TIMEOUT_S):
                load, problem = await engine.load(backend.answers), engine.metrics_problem
        except TimeoutError:
            load, problem = None, f"its metrics did not come within {_SCRAPE_TIMEOUT_S:g} s"
        self._retry_s = 0.0 if load else min(self._retry_s * 2 or backend.timings.busy_scrape_s, _MAX_RETRY_S)
        self._log_change(None if load else problem or "its metrics cannot be read")
        self._publish()  # a scrape may have shown the size of the KV cache
        self._report(load)

    def _report(self, load: Load | None) -> None:
        if load or self._backend.load:
            self._backend.load = load
            self._dispatcher.send(events.ReportLoad(self._backend.name, load))

    def _log_change(self, problem: str | None) -> None:
        backend, now_s = self._backend, asyncio.get_running_loop().time()
        extra = {"fields": {"backend": backend.name}}
        backend.metrics_problem = problem
        if problem:
            if not self._in_outage:
                message = f"{backend.name}: {problem}, so first tokens decide how much it is given."
                log.warning(f"{message} {backend.engine.metrics_advice}".rstrip(), extra=extra)
            self._in_outage, self._good_since_s = True, None
        elif self._good_since_s is None:
            self._good_since_s = now_s
        elif self._in_outage and now_s - self._good_since_s >= backend.timings.steady_metrics_s:
            self._in_outage = False
            log.info(f"{backend.name}: its metrics are back", extra=extra)
