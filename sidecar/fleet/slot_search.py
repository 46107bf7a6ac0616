"""Finds how many slots a model has, for an engine that does not say, such as Ollama.

While a request waits and every known slot is taken, we ask for a single token. If it comes back while
all those requests are still running, there is one more slot. Otherwise it is withdrawn, and has cost nothing.

That needs answers that outlast the probe, or the probe would take a freed slot and evict its cached prompt.
So beside short answers the next request is sent on trial instead, which wastes no work. A stream shows by
itself that it has a slot. One that may run in silence shields a probe, which queues behind it.

A count from an earlier run is used at once, but the server may have fewer now. While more requests run
than it has been shown to take, a probe that has to wait lowers the count.
"""

import asyncio
from collections.abc import Callable

from cachetools import FIFOCache

from policies.job import Job
from policies.queue_key import QueueKey
from policies.view import SchedulerView
from sidecar.engines.base import Engine, SlotProbe
from sidecar.fleet.slot_probing import POLL_S, Finding, Prober

_FIRST_REST_S, _REST_GROWTH, _MAX_REST_S = 1.0, 3.0, 3600.0
_UNCLEAR_TRIES = 4
_HEAD_START_S = 0.1  # for a request on trial to reach the server's queue before the probe does
_MAX_QUEUES = 256
# A probe that gets the slot just as an answer ends evicts that answer's cached prompt. Once a model queue
# has been found full a few times, that risk is no longer worth taking for a long prompt.
_CAREFUL_AFTER_REST_S, _LONG_PROMPT_TOKENS = 20.0, 2000


class SlotSearch:
    def __init__(
        self,
        backend: str,
        engine: Engine,
        probe: SlotProbe,
        scheduler: SchedulerView,
        on_found: Callable[[], None],
        patience_s: float,
    ):
        self._backend = backend
        self.engine = engine
        self.patience_s = patience_s
        self._ask_for_a_token = probe
        self._scheduler = scheduler
        self._on_found = on_found
        self._tasks: dict[QueueKey, asyncio.Task[None]] = {}
        # For each queue that was found full: until when it is left alone, and for how long.
        self._rests: FIFOCache[QueueKey, tuple[float, float]] = FIFOCache(_MAX_QUEUES)

    def contended(self, queue_key: QueueKey) -> None:
        """A request has begun to wait in this model queue."""
        if queue_key not in self._tasks:
            self._tasks[queue_key] = task = asyncio.create_task(self._search(self._prober(queue_key)))
            task.add_done_callback(lambda _: self._tasks.pop(queue_key))

    def test_remembered(self) -> None:
        """With too high a count, requests wait in the server and none here, so nothing is `contended`."""
        for queue_key in list(self.engine.found_slots):
            if self._is_in_doubt(self._prober(queue_key)):
                self.contended(queue_key)

    @property
    def found_full(self) -> frozenset[QueueKey]:
        """Any other model queue may have more slots than we know of."""
        return frozenset(self._rests)

    def forget(self) -> None:
        self._rests.clear()

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _prober(self, queue_key: QueueKey) -> Prober:
        return Prober(self._backend, queue_key, self._ask_for_a_token, self._scheduler)

    async def _search(self, prober: Prober) -> None:
        loop, queue_key = asyncio.get_running_loop(), prober.queue_key
        unclear_probes = 0  # in a row
        while True:
            await self._note_streams(prober)
            if not ((in_doubt := self._is_in_doubt(prober)) or self._is_wanted(prober)):
                break
            until_s, rest_s = self._rests.get(queue_key, (0.0, 0.0))
            holders = self._holders(prober, in_doubt=in_doubt, careful=rest_s > _CAREFUL_AFTER_REST_S)
            if not prober.would_outlast_an_answer():
                self._end_trial(queue_key)
            if (loop.time() < until_s and not in_doubt) or not holders:
                await asyncio.sleep(POLL_S if in_doubt else _FIRST_REST_S / 4)
            elif in_doubt:
                unclear_probes = await self._test_count(prober, holders, unclear_probes)
            elif unclear_probes or prober.would_outlast_an_answer():
                unclear_probes = 0
                self._conclude(queue_key, await self._trial(prober), rest_s)
            elif (finding := (await prober.probe(holders, self.patience_s))[0]) is Finding.UNCLEAR:
                unclear_probes += 1
            else:
                if finding is Finding.SPARE_SLOT:
                    self._prove(queue_key, len(holders) + 1)
                self._conclude(queue_key, finding, rest_s)
        self._end_trial(queue_key)

    def _conclude(self, queue_key: QueueKey, finding: Finding, rest_s: float) -> None:
        if finding is Finding.SPARE_SLOT:
            self._rests.pop(queue_key, None)
        else:  # a long prefill can also delay a probe, so "full" is only believed for a while
            rest_s = min(rest_s * _REST_GROWTH or _FIRST_REST_S, _MAX_REST_S)
            self._rests[queue_key] = asyncio.get_running_loop().time() + rest_s, rest_s
        if finding is not Finding.UNCLEAR:  # when unsure, one request too many starves nobody
            self.engine.on_trial.discard(queue_key)
        self._on_found()

    async def _test_count(self, prober: Prober, holders: list[Job], unclear_probes: int) -> int:
        """For a count that is in doubt. Returns how many probes in a row have been unclear."""
        queue_key = prober.queue_key
        finding, ended = await prober.probe(holders, self.patience_s)
        unclear_probes = unclear_probes + 1 if finding is Finding.UNCLEAR else 0
        await self._note_streams(prober)
        is_full = finding is Finding.FULL or unclear_probes > _UNCLEAR_TRIES * len(holders) or ended > 1
        if finding is Finding.SPARE_SLOT:
            self._prove(queue_key, len(holders) + 1)
        elif is_full and len(holders) > self._proven(queue_key):
            # Each further answer that it waited for was queued in the server. If none was, the next
            # probe will find the slot that we hold back.
            fewer = len(holders) - max(ended - 1, 1)
            self.engine.found_slots[queue_key] = max(fewer, self._proven(queue_key))
        else:
            return unclear_probes
        self._rests.pop(queue_key, None)
        self._on_found()
        return 0

    async def _trial(self, prober: Prober) -> Finding:
        """Offers the scheduler one slot more than is known."""
        loop, queue_key = asyncio.get_running_loop(), prober.queue_key
        slots = self.engine.found_slots.get(queue_key, 1)
        self.engine.on_trial.add(queue_key)
        self._on_found()
        until_s, finding, successes = loop.time() + self.patience_s, Finding.UNCLEAR, 0
        while loop.time() < until_s and (holders := prober.running()):
            sent_s = max(job.state.started_s or 0.0 for job in holders)
            if await prober.count_begun(slots) > slots or successes > 1:
                self._prove(queue_key, slots + 1)
                return Finding.SPARE_SLOT
            if len(holders) <= slots or prober.would_undo_a_load():
                await asyncio.sleep(POLL_S)
            elif all(job.shows_progress for job in holders):
                finding = Finding.FULL
                await asyncio.sleep(POLL_S / 2)
            elif (early_s := sent_s + min(_HEAD_START_S, prober.typical_s / 4) - loop.time()) > 0:
                await asyncio.sleep(early_s)
            elif (probed := await prober.probe_behind(holders, self.patience_s)) is Finding.SPARE_SLOT:
                successes, until_s = successes + 1, loop.time() + self.patience_s  # one may have won a race
            else:
                return probed
        return finding

    def _end_trial(self, queue_key: QueueKey) -> None:
        if queue_key in self.engine.on_trial:
            self.engine.on_trial.remove(queue_key)
            self._on_found()

    def _is_wanted(self, prober: Prober) -> bool:
        is_trying = prober.queue_key in self.engine.on_trial and bool(prober.running())
        return is_trying or self._scheduler.has_waiters(prober.queue_key)

    def _proven(self, queue_key: QueueKey) -> int:
        return self.engine.proven_slots.get(queue_key, 1)

    def _prove(self, queue_key: QueueKey, slots: int) -> None:
        found = self.engine.found_slots
        self.engine.proven_slots[queue_key] = max(self._proven(queue_key), slots)
        found[queue_key] = max(found.get(queue_key, 1), slots)

    async def _note_streams(self, prober: Prober) -> None:
        queue_key = prober.queue_key
        begun = await prober.count_begun(self._proven(queue_key))
        if self._proven(queue_key) < begun <= self.engine.found_slots.get(queue_key, 1):
            self._prove(queue_key, begun)

    def _is_in_doubt(self, prober: Prober) -> bool:
        """It has been sent more requests than it is known to run at once."""
        slots = self.engine.found_slots.get(prober.queue_key, 1)
        return min(len(prober.running()), slots) > self._proven(prober.queue_key)

    def _holders(self, prober: Prober, *, in_doubt: bool, careful: bool) -> list[Job]:
        """The requests that fill the model queue's known slots, or none if this is no time to probe."""
        endpoint = self._scheduler.backend(self._backend)
        queue_key, holders = prober.queue_key, prober.running()
        if in_doubt:  # a load would delay the probe, and so would those sent before the count was lowered
            is_time = endpoint.needs_no_load(queue_key) and len(holders) <= self.engine.found_slots[queue_key]
        else:
            is_time = len(holders) >= endpoint.slots(queue_key)
        if not (is_time and all(job.answers for job in holders)):
            return []  # embedding models have one slot
        if prober.would_undo_a_load():
            return []
        if careful and any(job.prompt_tokens > _LONG_PROMPT_TOKENS for job in holders):
            return []
        return holders
