"""Asks one model for a single token beside its running requests, and says what that shows of its slots."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

import httpx

from policies.job import Job, Phase
from policies.queue_key import QueueKey
from policies.view import SchedulerView
from sidecar.engines.base import SlotProbe

POLL_S = 0.05
# Streams that are moving show that no prefill is in the way, so a probe with a slot would be back sooner.
_SHORT_PATIENCE_S, _MOVING_TOKENS = 0.5, 20
_SETTLE_S = 0.03  # for the end of an answer to reach us, if that is what freed the slot
_SHORT_ANSWER_S = 3.0  # about as long as a probe is waited for


class Finding(Enum):
    SPARE_SLOT = auto()
    FULL = auto()
    UNCLEAR = auto()  # an answer ended, or was being stopped, during the probe


class Prober:
    """For one model queue of one backend."""

    def __init__(self, backend: str, queue_key: QueueKey, ask: SlotProbe, scheduler: SchedulerView) -> None:
        self.queue_key = queue_key
        self._backend, self._ask, self._scheduler = backend, ask, scheduler

    @property
    def typical_s(self) -> float:
        return self._scheduler.cost_model(self.queue_key).typical_s

    def running(self) -> list[Job]:
        return list(self._scheduler.backend(self._backend).holders(self.queue_key))

    async def count_begun(self, known: int) -> int:
        """How many streams hold a slot, or any number up to `known` if they are no more.

        The first token of one can be read before the end of the one whose slot it took.
        """
        begun = [job for job in self.running() if job.progress.tokens]
        if len(begun) <= known:
            return len(begun)
        count_ended = self._counter_of_ends(begun)
        await asyncio.sleep(_SETTLE_S)
        return len(begun) - count_ended()

    def would_undo_a_load(self) -> bool:
        endpoint = self._scheduler.backend(self._backend)
        return not (endpoint.needs_no_load(self.queue_key) or endpoint.loading == self.queue_key)

    def would_outlast_an_answer(self) -> bool:
        """Whether a probe would probably still be waiting when one of the running answers ends."""
        now_s = asyncio.get_running_loop().time()

        def left_s(job: Job) -> float:
            if job.progress.tokens:
                return self._scheduler.remaining_s(job, now_s)
            return max(job.size_s, now_s - (job.state.started_s or now_s))  # it may outrun its forecast

        return any(left_s(job) < _SHORT_ANSWER_S for job in self.running())

    async def probe(self, holders: list[Job], patience_s: float) -> tuple[Finding, int]:
        """Also how many of the holders ended before it did."""
        count_ended = self._counter_of_ends(holders)
        # A request that has shown no output may not have reached its slot yet, and a probe could win
        # the race for it. It cannot win twice.
        for _ in range(1 if all(job.progress.tokens for job in holders) else 2):
            if not await self._gets_a_slot(holders, patience_s):
                return Finding.FULL, count_ended()
            ended = count_ended()
            await asyncio.sleep(_SETTLE_S)
            if count_ended() or self.would_undo_a_load():
                return Finding.UNCLEAR, ended
        return Finding.SPARE_SLOT, 0

    async def probe_behind(self, holders: list[Job], patience_s: float) -> Finding:
        """For when the last of them is on trial.

        On a full server the probe would need two answers to end, and is withdrawn between them.
        """
        loop, count_ended = asyncio.get_running_loop(), self._counter_of_ends(holders)
        until_s, probe = loop.time() + patience_s, asyncio.create_task(self._ask(self.queue_key))
        try:
            while not (await asyncio.wait([probe], timeout=POLL_S / 2))[0]:
                if count_ended():
                    until_s = min(until_s, loop.time() + self.typical_s / 2)
                if loop.time() > until_s or count_ended() > 1:
                    return Finding.FULL if count_ended() == 1 else Finding.UNCLEAR
            await asyncio.sleep(_SETTLE_S)
            return Finding.SPARE_SLOT if probe.result() and count_ended() < 2 else Finding.UNCLEAR
        except httpx.HTTPError:
            return Finding.FULL
        finally:
            probe.cancel()

    async def _gets_a_slot(self, holders: list[Job], patience_s: float) -> bool:
        loop = asyncio.get_running_loop()
        began_s, probe = loop.time(), asyncio.create_task(self._ask(self.queue_key))
        before = [job.progress.tokens for job in holders]
        try:
            while not (await asyncio.wait([probe], timeout=POLL_S))[0]:
                moved = min(job.progress.tokens - tokens for job, tokens in zip(holders, before, strict=True))
                if loop.time() - began_s > (_SHORT_PATIENCE_S if moved >= _MOVING_TOKENS else patience_s):
                    return False
            return probe.result()
        except httpx.HTTPError:
            return False
        finally:
            probe.cancel()

    def _counter_of_ends(self, holders: list[Job]) -> Callable[[], int]:
        """One that is being paused has let go of its real slot before the scheduler hears of it."""
        attempts = [(job, job.state.started_s) for job in holders]
        return lambda: sum(
            job.state.phase is not Phase.RUNNING
            or job.state.started_s != started_s
            or self._scheduler.is_stopping(job)
            for job, started_s in attempts
        )
