"""Runs the engine model against the real clock."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Generic, TypeVar

from policies.simulation.engine_model import EngineJob, EngineModel

FINEST_TICK_S = 0.001  # timers are no finer than this; a faster engine yields several tokens at once

_Model_co = TypeVar("_Model_co", bound=EngineModel, covariant=True)


class LiveEngine(Generic[_Model_co]):
    def __init__(self, model: _Model_co, tick_s: float = FINEST_TICK_S) -> None:
        self.model = model
        self._tick_s = tick_s
        self.tokens_generated = 0
        self._wakers: dict[EngineJob, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def jobs(self) -> list[EngineJob]:
        """Those that are waiting or running, in order of arrival."""
        return list(self._wakers)

    async def run(self, job: EngineJob) -> AsyncGenerator[range, None]:
        """Yield the indices of the job's new tokens, from the end of its prefill. Closing cancels the job."""
        waker = self._wakers[job] = asyncio.Event()
        self.model.submit(job, time.monotonic())
        self._advance()
        try:
            await waker.wait()
            yielded = 0
            while True:
                waker.clear()
                now_s = time.monotonic()
                produced = self.model.tokens_produced(job, now_s)
                next_token_s = self.model.next_token_s(job, now_s)
                self.tokens_generated += produced - yielded
                yield range(yielded, produced)
                if next_token_s is None:
                    return
                yielded = produced
                # Its end wakes it sooner: a proxy holds the slot until it has seen the last token.
                delay_s = max(next_token_s - time.monotonic(), self._tick_s)
                tick = asyncio.get_running_loop().call_later(delay_s, waker.set)
                await waker.wait()
                tick.cancel()
        finally:
            del self._wakers[job]
            self.model.cancel(job, time.monotonic())
            self._advance()

    def _advance(self) -> None:
        now_s = time.monotonic()
        for event in self.model.advance(now_s):
            if waker := self._wakers.get(event.job):
                waker.set()
        if self._timer is not None:
            self._timer.cancel()
        if self._wakers and (due_s := self.model.next_event_s) is not None:
            self._timer = asyncio.get_running_loop().call_later(due_s - now_s, self._advance)
