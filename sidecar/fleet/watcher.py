"""Watches one backend, and tells the scheduler what it can take."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import httpx

from policies import events
from policies.endpoints.capacity import Capacity, Sleep
from policies.queue_key import QueueKey
from policies.view import BackendView
from sidecar.dispatcher import Dispatcher
from sidecar.engines.model_list import full_name
from sidecar.fleet.aliases import Aliases
from sidecar.fleet.backend import Backend
from sidecar.fleet.capacity_store import NOTHING, CapacityStore, Learned
from sidecar.fleet.load_feed import LoadFeed
from sidecar.fleet.slot_search import SlotSearch
from sidecar.fleet.waiting import wait_at_most

log = logging.getLogger("headway")

_LOADING_INTERVAL_S, _ASLEEP_INTERVAL_S, _FRESH_CHECK_S = 0.2, 1.0, 2.0
_SURVEY_WAIT_S = 0.25


class Watcher:
    def __init__(
        self,
        backend: Backend,
        dispatcher: Dispatcher,
        store: CapacityStore,
        on_check: Callable[[Backend], None],
    ) -> None:
        self.backend = backend
        self.search: SlotSearch | None = None
        self._dispatcher = dispatcher
        self._store = store
        self._on_check = on_check
        self._feed = LoadFeed(backend, dispatcher, self.publish)
        self._check_soon = asyncio.Event()
        self._next_check = asyncio.Event()  # set when a check that has yet to begin is over
        self._is_checking = False
        self._was_loading = False  # at the last check, so that the next one is due soon already
        self._heard_enough = asyncio.Event()  # the latest check is over, or is taking too long to wait for
        self._answered: str | None = None  # a loading model that has given a whole answer
        self._survey_due, self._surveyed = asyncio.Event(), asyncio.Event()
        self._published: Capacity | None = None
        self._remembered = NOTHING
        self._logged_health: tuple[bool, bool] | None = None
        self._logged_asleep = False
        self._logged_role_problem: str | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [
            asyncio.create_task(each) for each in (self._watch(), self._feed.run(), self._survey())
        ]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.search:
            self.search.close()

    async def close(self) -> None:
        self.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.backend.close()

    def check_soon(self) -> None:
        self._check_soon.set()

    async def checked_afresh(self) -> None:
        """Does not wait long for a backend that is slow to answer."""
        self.check_soon()
        await wait_at_most(self._next_check, _FRESH_CHECK_S)

    async def looked_for(self) -> None:
        """Waits for the check that is under way, or else for a new one."""
        if not self._is_checking:
            self._heard_enough.clear()
            self.check_soon()
        await wait_at_most(self._heard_enough, 2 * self.backend.timings.detection_s)

    def dispatched(self) -> None:
        self._feed.wake()
        # The scheduler holds work back until it hears what was evicted, or that the backend has woken.
        if (self._is_loading and not self._was_loading) or self.backend.engine.sleep:
            self.check_soon()

    def answered(self, model: str) -> None:
        loading = self._endpoint.loading
        if loading is not None and loading.model == full_name(model):
            # A model that was evicted straight after its answer would be mistaken for an alias.
            if not self._endpoint.load_may_be_undone:
                self._answered = loading.model
            self.check_soon()

    def publish(self) -> None:
        if (capacity := self._capacity()) != self._published:
            self._publish(capacity)
        if self._logged_health:
            self._log_health()

    def follow_engine(self) -> None:
        """Keeps a slot search for an engine whose slots are neither given nor reported."""
        engine = self.backend.engine
        probe = engine.slot_probe()
        if self.search and (self.search.engine is not engine or probe is None):
            self.search.close()
            self.search = None
        if probe is None:
            return
        if self.search is None:
            remembered = self._store.get(self._store_key).slots
            engine.found_slots.update({QueueKey.parse(name): slots for name, slots in remembered.items()})
            name, patience_s = self.backend.name, self.backend.timings.slot_probe_s
            self.search = SlotSearch(name, engine, probe, self._dispatcher.view, self._publish, patience_s)
        elif not engine.loaded and not self._endpoint.running():
            # It may have been restarted between two probes, with another number of slots.
            engine.forget()
            self.search.forget()
        if not self.backend.observe_only:
            self.search.test_remembered()

    def remember(self) -> None:
        """Stores what has changed. Siblings share a key, and would otherwise overwrite it at every check."""
        engine, endpoint = self.backend.engine, self._endpoint
        if self.search and self.search.engine is engine:
            learned = Learned(slots={str(key): slots for key, slots in engine.found_slots.items()})
        elif endpoint.capacity.adaptive and self.backend.detected:
            learned = Learned(limit=endpoint.known_limit)
        else:
            return
        if learned != self._remembered:
            self._store.put(self._store_key, learned)
        self._remembered = learned

    @property
    def _store_key(self) -> str:
        """With no address, so that a new pod starts from what its siblings have shown."""
        settings = self.backend.settings
        return " ".join(filter(None, (self.backend.engine.kind, settings.url, settings.service)))

    def _capacity(self) -> Capacity:
        capacity = self.backend.offered_capacity()
        if capacity.adaptive:
            return replace(capacity, known_limit=self._store.get(self._store_key).limit)
        return replace(capacity, found_full=self.search.found_full) if self.search else capacity

    def _publish(self, capacity: Capacity | None = None) -> None:
        self._published = capacity or self._capacity()
        self._dispatcher.send(events.SetCapacity(self.backend.name, self._published))

    async def _watch(self) -> None:
        backend, aliases = self.backend, Aliases()
        while True:
            self._check_soon.clear()
            checked, self._next_check = self._next_check, asyncio.Event()
            at_work, self._answered = self._answered or self._streaming_loader(), None
            await self._check()
            if (loading := self._endpoint.loading) and loading.model != at_work:
                at_work = None  # another model has started since, and may have evicted it
            self._check_for_silence()
            self.follow_engine()
            self._publish()
            self._dispatcher.send(
                events.ReportResident(backend.name, aliases.resident(backend.engine.loaded, at_work))
            )
            self.remember()
            self._log_health()
            self._on_check(backend)
            await self._begin_survey()
            checked.set()
            self._heard_enough.set()
            self._was_loading = self._is_loading
            await wait_at_most(self._check_soon, self._interval_s())

    async def _begin_survey(self) -> None:
        """Waits a moment, which is enough for the first request to a new backend or model to gain by it."""
        if self.backend.is_up and not self._survey_due.is_set() and self.backend.engine.unsurveyed_models():
            self._surveyed.clear()
            self._survey_due.set()
            await wait_at_most(self._surveyed, _SURVEY_WAIT_S)

    async def _survey(self) -> None:
        """Apart from the checks: a server can have many models, and a failure says nothing of its health."""
        while await self._survey_due.wait():
            engine = self.backend.engine
            for model in engine.unsurveyed_models():
                with contextlib.suppress(httpx.HTTPError):  # it is asked again after the next check
                    await engine.survey(model)
            self._survey_due.clear()
            self._surveyed.set()

    async def _check(self) -> None:
        loop, backend = asyncio.get_running_loop(), self.backend

        timer: asyncio.TimerHandle

        def stop_waiting() -> None:
            nonlocal timer
            backend.presume_up()
            self.publish()
            self._heard_enough.set()
            timer = loop.call_later(backend.timings.detection_s, stop_waiting)

        timer = loop.call_later(backend.timings.detection_s, stop_waiting)
        self._is_checking = True
        self._heard_enough.clear()
        try:
            await backend.check(has_peers=len(self._dispatcher.view.backends()) > 1)
        finally:
            self._is_checking = False
            timer.cancel()

    def _interval_s(self) -> float:
        if self._is_loading:
            return _LOADING_INTERVAL_S
        if self.backend.problem:
            return self.backend.timings.unhealthy_probe_s
        if not self.backend.detected:
            rest_s = max(self.backend.detection_rest_s, self.backend.timings.unhealthy_probe_s)
            return min(rest_s, self.backend.timings.healthy_probe_s)
        sleep = self.backend.engine.sleep
        may_wake = sleep is Sleep.UNTIL_WOKEN or (sleep and self._endpoint.running())
        return _ASLEEP_INTERVAL_S if may_wake else self.backend.timings.healthy_probe_s

    def _check_for_silence(self) -> None:
        outlier_detector, now_s = self.backend.outlier_detector, asyncio.get_running_loop().time()
        # A remote prefill is silent on both of its backends, and has a timeout of its own.
        running = (job for job in self._endpoint.running() if job.state.prefill_worker is None)
        # The scheduler knows of no load that it did not decide on.
        loading = self._is_loading or self.backend.observe_only or bool(self.backend.engine.sleep)
        outlier_detector.look(running, now_s, loading=loading)
        if outlier_detector.ejection and self.backend.is_up and now_s >= outlier_detector.rest_until_s:
            outlier_detector.readmit()

    @functools.cached_property
    def _endpoint(self) -> BackendView:
        return self._dispatcher.view.backend(self.backend.name)

    @property
    def _is_loading(self) -> bool:
        return self._endpoint.loading is not None

    def _streaming_loader(self) -> str | None:
        """The model that the scheduler takes to be loading, if it has begun to answer."""
        endpoint = self._endpoint
        if (queue_key := endpoint.loading) is None or endpoint.load_may_be_undone:
            return None
        streams = any(job.progress.tokens for job in endpoint.running() if job.queue_key == queue_key)
        return queue_key.model if streams else None

    def _log_health(self) -> None:
        backend = self.backend
        if (role_problem := backend.role_problem()) and role_problem != self._logged_role_problem:
            log.warning(f"{backend.name} {role_problem}", extra={"fields": backend.log_fields()})
        self._logged_role_problem = role_problem
        if (asleep := bool(backend.engine.sleep)) != self._logged_asleep:
            news = "is asleep" if asleep else "is awake"
            log.info(f"{backend.name} {news}", extra={"fields": backend.log_fields()})
            self._logged_asleep = asleep
        health = backend.is_up, backend.problem is None
        if health == self._logged_health:
            return
        self._logged_health = health
        if backend.problem:
            log.warning(f"{backend.name} {backend.problem}", extra={"fields": backend.log_fields()})
        else:
            fields = backend.log_fields() | {"kind": backend.engine.kind}
            log.info(f"{backend.name} is up", extra={"fields": fields})
