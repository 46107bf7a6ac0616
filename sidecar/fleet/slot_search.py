"""Finds how many slots a model has, for an engine that does not say, such as Ollama.

While a request waits and every known slot is taken, we ask for a single token. If it comes back while
all those requests are still running, there is one more slot. This works for any API, streamed or
not, and never sends a real request out of order.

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
        loop, unclear = asyncio.get_running_loop(), 0
        while (in_doubt := self._is_in_doubt(queue_key)) or self._scheduler.has_waiters(queue_key):
            until_s, rest_s = self._rests.get(queue_key, (0.0, 0.0))
            holders = self._holders(queue_key, in_doubt=in_doubt, careful=rest_s > _CAREFUL_AFTER_REST_S)
            if (loop.time() < until_s and not in_doubt) or not holders:
                await asyncio.sleep(_POLL_S if in_doubt else _FIRST_REST_S / 4)
                continue
            finding, ended = await self._probe(queue_key, holders)
            unclear = unclear + 1 if finding is _Finding.UNCLEAR else 0
            is_full = finding is _Finding.FULL or unclear > _UNCLEAR_TRIES * len(holders)
            self._note_streams(queue_key)
            if finding is _Finding.SPARE_SLOT:
                self._rests.pop(queue_key, None)
                self._prove(queue_key, len(holders) + 1)
            elif in_doubt and (is_full or ended > 1) and len(holders) > self._proven(queue_key):
                # Each further answer that it waited for was queued in the server. If none was, the next
                # probe will find the slot that we hold back.
                fewer = len(holders) - max(ended - 1, 1)
                self.engine.found_slots[queue_key], unclear = max(fewer, self._proven(queue_key)), 0
            elif is_full:
                # A long prefill can also delay a probe, so "full" is only believed for a while.
                rest_s, unclear = min(rest_s * _REST_GROWTH or _FIRST_REST_S, _MAX_REST_S), 0
                self._rests[queue_key] = loop.time() + rest_s, rest_s
            else:
                continue
            self._on_found()

    def _proven(self, queue_key: QueueKey) -> int:
        return self.engine.proven_slots.get(queue_key, 1)

    def _prove(self, queue_key: QueueKey, slots: int) -> None:
        found = self.engine.found_slots
        self.engine.proven_slots[queue_key] = max(self._proven(queue_key), slots)
        found[queue_key] = max(found.get(queue_key, 1), slots)

    def _note_streams(self, queue_key: QueueKey) -> None:
        """Each that has begun holds a slot."""
        holders = self._scheduler.backend(self._backend).holders(queue_key)
        begun = sum(bool(job.progress.tokens) for job in holders)
        if self._proven(queue_key) < begun <= self.engine.found_slots.get(queue_key, 1):
            self._prove(queue_key, begun)

    def _is_in_doubt(self, queue_key: QueueKey) -> bool:
        """It has been sent more requests than it is known to run at once."""
        self._note_streams(queue_key)
        running = len(list(self._scheduler.backend(self._backend).holders(queue_key)))
        return min(running, self.engine.found_slots.get(queue_key, 1)) > self._proven(queue_key)

    def _holders(self, queue_key: QueueKey, *, in_doubt: bool, careful: bool) -> list[Job]:
        """The requests that fill the model queue's known slots, or none if this is no time to probe."""
        endpoint = self._scheduler.backend(self._backend)
        holders = list(endpoint.holders(queue_key))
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
        attempts = [job.state.started_s for job in holders]

        def count_ended() -> int:
            # One that is being paused has let go of its real slot before the scheduler hears of it.
            return sum(
                job.state.phase is not Phase.RUNNING
                or job.state.started_s != started_s
                or self._scheduler.is_stopping(job)
                for job, started_s in zip(holders, attempts, strict=True)
            )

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
