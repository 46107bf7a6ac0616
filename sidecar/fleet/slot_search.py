"""Finds how many slots a model has, for an engine that does not say, such as Ollama.

While a request waits and every known slot is taken, we ask for a single token. If it comes back while
all those requests are still running, there is one more slot. Otherwise it is withdrawn, and has cost nothing.

That needs answers that outlast the probe, or the probe would take a freed slot and evict its cached prompt.
So beside short answers the next request is sent on trial instead, which wastes no work. A stream shows by
itself that it has a slot. An unstreamed request shields a probe, which queues behind it.

A count from an earlier run is used at once, but the server may have fewer now. While more requests run
than it has been shown to take, a probe that has to wait lowers the count.
"""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

import httpx
from cachetools import FIFOCache

from policies.job import Job, Phase
from policies.queue_key import QueueKey
from policies.view import SchedulerView
from sidecar.engines.base import Engine, SlotProbe

# Streams that are moving show that no prefill is in the way, so a probe with a slot would be back sooner.
_SHORT_PATIENCE_S, _MOVING_TOKENS, _POLL_S = 0.5, 20, 0.05
_SETTLE_S = 0.03  # for the end of an answer to reach us, if that is what freed the slot
_FIRST_REST_S, _REST_GROWTH, _MAX_REST_S = 1.0, 3.0, 3600.0
_UNCLEAR_TRIES = 4
_SHORT_ANSWER_S = 3.0  # about as long as a probe is waited for
_HEAD_START_S = 0.1  # for a request on trial to reach the server's queue before the probe does
_MAX_QUEUES = 256
# A probe that gets the slot just as an answer ends evicts that answer's cached prompt. Once a model queue
# has been found full a few times, that risk is no longer worth taking for a long prompt.
_CAREFUL_AFTER_REST_S, _LONG_PROMPT_TOKENS = 20.0, 2000


class _Finding(Enum):
    SPARE_SLOT = auto()
    FULL = auto()
    UNCLEAR = auto()  # an answer ended, or was being stopped, during the probe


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
            self._tasks[queue_key] = task = asyncio.create_task(self._search(queue_key))
            task.add_done_callback(lambda _: self._tasks.pop(queue_key))

    def test_remembered(self) -> None:
        """With too high a count, requests wait in the server and none here, so nothing is `contended`."""
        for queue_key in filter(self._is_in_doubt, list(self.engine.found_slots)):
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

    async def _search(self, queue_key: QueueKey) -> None:
        loop, unclear, on_trial = asyncio.get_running_loop(), 0, self.engine.on_trial
        while (in_doubt := self._is_in_doubt(queue_key)) or self._is_wanted(queue_key):
            until_s, rest_s = self._rests.get(queue_key, (0.0, 0.0))
            holders = self._holders(queue_key, in_doubt=in_doubt, careful=rest_s > _CAREFUL_AFTER_REST_S)
            if queue_key in on_trial and not self._end_soon(queue_key):
                self._end_trial(queue_key)
            if (loop.time() < until_s and not in_doubt) or not holders:
                await asyncio.sleep(_POLL_S if in_doubt else _FIRST_REST_S / 4)
            elif in_doubt:
                unclear = await self._test_count(queue_key, holders, unclear)
            elif unclear or self._end_soon(queue_key):
                unclear = 0
                self._conclude(queue_key, await self._trial(queue_key), rest_s)
            elif (finding := (await self._probe(queue_key, holders))[0]) is _Finding.UNCLEAR:
                unclear = 1  # so the next try is a trial
            else:
                if finding is _Finding.SPARE_SLOT:
                    self._prove(queue_key, len(holders) + 1)
                self._conclude(queue_key, finding, rest_s)
        self._end_trial(queue_key)

    def _conclude(self, queue_key: QueueKey, finding: _Finding, rest_s: float) -> None:
        if finding is _Finding.SPARE_SLOT:
            self._rests.pop(queue_key, None)
        else:  # a long prefill can also delay a probe, so "full" is only believed for a while
            rest_s = min(rest_s * _REST_GROWTH or _FIRST_REST_S, _MAX_REST_S)
            self._rests[queue_key] = asyncio.get_running_loop().time() + rest_s, rest_s
        if finding is not _Finding.UNCLEAR:  # when unsure, one request too many starves nobody
            self.engine.on_trial.discard(queue_key)
        self._on_found()

    async def _test_count(self, queue_key: QueueKey, holders: list[Job], unclear: int) -> int:
        """For a count that is in doubt. Returns how many probes in a row have been unclear."""
        finding, ended = await self._probe(queue_key, holders)
        unclear = unclear + 1 if finding is _Finding.UNCLEAR else 0
        self._note_streams(queue_key)
        is_full = finding is _Finding.FULL or unclear > _UNCLEAR_TRIES * len(holders) or ended > 1
        if finding is _Finding.SPARE_SLOT:
            self._prove(queue_key, len(holders) + 1)
        elif is_full and len(holders) > self._proven(queue_key):
            # Each further answer that it waited for was queued in the server. If none was, the next
            # probe will find the slot that we hold back.
            fewer = len(holders) - max(ended - 1, 1)
            self.engine.found_slots[queue_key] = max(fewer, self._proven(queue_key))
        else:
            return unclear
        self._rests.pop(queue_key, None)
        self._on_found()
        return 0

    async def _trial(self, queue_key: QueueKey) -> _Finding:
        """Offers the scheduler one slot more than is known."""
        loop, slots = asyncio.get_running_loop(), self.engine.found_slots.get(queue_key, 1)
        self.engine.on_trial.add(queue_key)
        self._on_found()
        until_s, finding, successes = loop.time() + self.patience_s, _Finding.UNCLEAR, 0
        while loop.time() < until_s and (holders := self._running(queue_key)):
            typical_s = self._scheduler.cost_model(queue_key).typical_s
            sent_s = max(job.state.started_s or 0.0 for job in holders)
            if self._count_begun(queue_key) > slots or successes > 1:
                self._prove(queue_key, slots + 1)
                return _Finding.SPARE_SLOT
            if len(holders) <= slots or self._would_undo_a_load(queue_key):
                await asyncio.sleep(_POLL_S)
            elif all(job.streams for job in holders):
                finding = _Finding.FULL
                await asyncio.sleep(_POLL_S / 2)
            elif (early_s := sent_s + min(_HEAD_START_S, typical_s / 4) - loop.time()) > 0:
                await asyncio.sleep(early_s)
            elif (probed := await self._probe_behind(queue_key, holders)) is _Finding.SPARE_SLOT:
                successes, until_s = successes + 1, loop.time() + self.patience_s  # one may have won a race
            else:
                return probed
        return finding

    async def _probe_behind(self, queue_key: QueueKey, holders: list[Job]) -> _Finding:
        """On a full server the probe would need two answers to end, and is withdrawn between them."""
        loop, count_ended = asyncio.get_running_loop(), self._counter_of_ends(holders)
        until_s, probe = loop.time() + self.patience_s, asyncio.create_task(self._ask_for_a_token(queue_key))
        try:
            while not (await asyncio.wait([probe], timeout=_POLL_S / 2))[0]:
                if count_ended():
                    until_s = min(until_s, loop.time() + self._scheduler.cost_model(queue_key).typical_s / 2)
                if loop.time() > until_s or count_ended() > 1:
                    return _Finding.FULL if count_ended() == 1 else _Finding.UNCLEAR
            await asyncio.sleep(_SETTLE_S)
            return _Finding.SPARE_SLOT if probe.result() and count_ended() < 2 else _Finding.UNCLEAR
        except httpx.HTTPError:
            return _Finding.FULL
        finally:
            probe.cancel()

    def _end_trial(self, queue_key: QueueKey) -> None:
        if queue_key in self.engine.on_trial:
            self.engine.on_trial.remove(queue_key)
            self._on_found()

    def _is_wanted(self, queue_key: QueueKey) -> bool:
        is_trying = queue_key in self.engine.on_trial and bool(self._running(queue_key))
        return is_trying or self._scheduler.has_waiters(queue_key)

    def _end_soon(self, queue_key: QueueKey) -> bool:
        """Whether a probe would probably still be waiting when one of the running answers ends."""
        now_s = asyncio.get_running_loop().time()

        def left_s(job: Job) -> float:
            if job.progress.tokens:
                return self._scheduler.remaining_s(job, now_s)
            return max(job.size_s, now_s - (job.state.started_s or now_s))  # it may outrun its forecast

        return any(left_s(job) < _SHORT_ANSWER_S for job in self._running(queue_key))

    def _running(self, queue_key: QueueKey) -> list[Job]:
        return list(self._scheduler.backend(self._backend).holders(queue_key))

    def _count_begun(self, queue_key: QueueKey) -> int:
        return sum(bool(job.progress.tokens) for job in self._running(queue_key))

    def _counter_of_ends(self, holders: list[Job]) -> Callable[[], int]:
        """One that is being paused has let go of its real slot before the scheduler hears of it."""
        attempts = [(job, job.state.started_s) for job in holders]
        return lambda: sum(
            job.state.phase is not Phase.RUNNING
            or job.state.started_s != started_s
            or self._scheduler.is_stopping(job)
            for job, started_s in attempts
        )

    def _proven(self, queue_key: QueueKey) -> int:
        return self.engine.proven_slots.get(queue_key, 1)

    def _prove(self, queue_key: QueueKey, slots: int) -> None:
        found = self.engine.found_slots
        self.engine.proven_slots[queue_key] = max(self._proven(queue_key), slots)
        found[queue_key] = max(found.get(queue_key, 1), slots)

    def _note_streams(self, queue_key: QueueKey) -> None:
        """Each that has begun holds a slot."""
        begun = self._count_begun(queue_key)
        if self._proven(queue_key) < begun <= self.engine.found_slots.get(queue_key, 1):
            self._prove(queue_key, begun)

    def _is_in_doubt(self, queue_key: QueueKey) -> bool:
        """It has been sent more requests than it is known to run at once."""
        self._note_streams(queue_key)
        running = len(self._running(queue_key))
        return min(running, self.engine.found_slots.get(queue_key, 1)) > self._proven(queue_key)

    def _holders(self, queue_key: QueueKey, *, in_doubt: bool, careful: bool) -> list[Job]:
        """The requests that fill the model queue's known slots, or none if this is no time to probe."""
        endpoint = self._scheduler.backend(self._backend)
        holders = self._running(queue_key)
        if in_doubt:  # a load would delay the probe, and so would those sent before the count was lowered
            is_time = endpoint.needs_no_load(queue_key) and len(holders) <= self.engine.found_slots[queue_key]
        else:
            is_time = len(holders) >= endpoint.slots(queue_key)
        if not (is_time and all(job.answers for job in holders)):
            return []  # embedding models have one slot
        if self._would_undo_a_load(queue_key):
            return []
        if careful and any(job.prompt_tokens > _LONG_PROMPT_TOKENS for job in holders):
            return []
        return holders

    def _would_undo_a_load(self, queue_key: QueueKey) -> bool:
        endpoint = self._scheduler.backend(self._backend)
        return not (endpoint.needs_no_load(queue_key) or endpoint.loading == queue_key)

    async def _probe(self, queue_key: QueueKey, holders: list[Job]) -> tuple[_Finding, int]:
        """Also how many of the holders ended before it did."""
        count_ended = self._counter_of_ends(holders)
        # A request that has shown no output may not have reached its slot yet, and a probe could win
        # the race for it. It cannot win twice.
        for _ in range(1 if all(job.progress.tokens for job in holders) else 2):
            if not await self._gets_a_slot(queue_key, holders):
                return _Finding.FULL, count_ended()
            ended = count_ended()
            await asyncio.sleep(_SETTLE_S)
            if count_ended() or self._would_undo_a_load(queue_key):
                return _Finding.UNCLEAR, ended
        return _Finding.SPARE_SLOT, 0

    async def _gets_a_slot(self, queue_key: QueueKey, holders: list[Job]) -> bool:
        loop = asyncio.get_running_loop()
        began_s, probe = loop.time(), asyncio.create_task(self._ask_for_a_token(queue_key))
        before = [job.progress.tokens for job in holders]
        try:
            while not (await asyncio.wait([probe], timeout=_POLL_S))[0]:
                now_s = loop.time()
                moved = min(job.progress.tokens - tokens for job, tokens in zip(holders, before, strict=True))
                if now_s - began_s > (_SHORT_PATIENCE_S if moved >= _MOVING_TOKENS else self.patience_s):
                    return False
            return probe.result()
        except httpx.HTTPError:
            return False
        finally:
            probe.cancel()
