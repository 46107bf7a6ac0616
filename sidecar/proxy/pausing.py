"""Stops one request's attempt when the scheduler asks, if that is safe."""

import asyncio
import logging

import httpx

from policies.decisions import Stop
from policies.estimates.cost_model import Served
from policies.job import Interruption, Job
from sidecar.engines.resume_check import CONTEXT_MARGIN_TOKENS
from sidecar.fleet.backend import Backend
from sidecar.protocols.continuation import Continuation
from sidecar.protocols.unpausable import Unpausable
from sidecar.proxy.response import Reply
from sidecar.proxy.resuming import PATIENCE_S, Resumer
from sidecar.proxy.services import Services

log = logging.getLogger("headway")

_MIN_TOKENS_LEFT = 8


class Pauser:
    """The scheduler's view of a running answer."""

    def __init__(self, services: Services, job: Job, reply: Reply, resumer: Resumer) -> None:
        self._services = services
        self._job = job
        self._reply = reply
        self._resumer = resumer
        self._loop = asyncio.get_running_loop()
        self._backend: Backend | None = None
        self._unpausable: Unpausable | None = Unpausable.API
        self._may_restart = False
        self._stopping: asyncio.Task[None] | None = None

    def consider(self, *, repeatable: bool) -> None:
        """Call once the resumer has read the request."""
        self._unpausable = (
            self._resumer.unpausable if self._services.dispatcher.scheduler.preempts else Unpausable.OFF
        )
        forbidden = self._unpausable in (Unpausable.OFF, Unpausable.OPTED_OUT)
        self._may_restart = repeatable and self._job.answers > 0 and not forbidden

    def running_on(self, backend: Backend) -> None:
        self._backend = backend

    def produced_tokens(self, now_s: float) -> float:
        # A resumed leg has shown nothing until its own first token, and is still reading its prompt.
        return (
            self._reply.meter.frames if self._reply.meter and self._reply.leg_first_token_s is not None else 0
        )

    def interruption(self) -> Interruption:
        backend, reply = self._backend, self._reply
        if len(self._job.assignments) > 1:  # another backend is reading its prompt
            return Interruption.NONE
        if backend is None or self._services.fleet.may_have_spare_slots(backend, self._job.queue_key):
            return Interruption.NONE
        if (
            not self._unpausable
            and reply.continuation
            and self._resumer.verdict(backend.engine) is not Unpausable.TEMPLATE
        ):
            return Interruption.PAUSE
        return Interruption.RESTART if self._may_restart and reply.meter is None else Interruption.NONE

    def unpausable(self) -> Unpausable | None:
        """Why the request was not pausable, as far as is known."""
        if self._job.pauses:
            return None
        if self._unpausable or self._backend is None:
            return self._unpausable or Unpausable.UNCHECKED
        if (continuation := self._reply.continuation) is None:
            return Unpausable.API
        engine, resumer = self._backend.engine, self._resumer
        return (
            Unpausable.THINKING
            if continuation.thinks() and not resumer.cuts_thinking(engine)
            else resumer.verdict(engine)
        )

    def stop(self, decision: Stop) -> None:
        self._stopping = self._loop.create_task(self._stop(decision.how))

    def abandon_stop(self) -> None:
        """The attempt has ended by itself."""
        if self._stopping:
            self._stopping.cancel()
            self._stopping = None

    async def account_for_cut(self) -> Served:
        """Call while the slot is still held. Returns what the attempt did."""
        continuation, first_token_s, job = self._reply.continuation, self._reply.leg_first_token_s, self._job
        if continuation is None or first_token_s is None or job.started_s is None or self._backend is None:
            return Served(0, 0, whole=False)
        prefill_s, decode_s = first_token_s - job.started_s, self._loop.time() - first_token_s
        earlier_tokens = continuation.earlier_tokens
        continuation.cut(decode_s)
        await self._resumer.count_on(self._backend, continuation)
        return Served(
            job.prompt_tokens + earlier_tokens,
            continuation.tokens - earlier_tokens,
            prefill_s,
            decode_s,
            whole=False,
        )

    async def _stop(self, how: Interruption) -> None:
        """Always answers the scheduler, which asks nothing more of the model queue until then."""
        try:
            async with asyncio.timeout(PATIENCE_S):
                ready = self._reply.meter is None if how is Interruption.RESTART else await self._find_cut()
        except (httpx.HTTPError, TimeoutError):
            ready = False
        except Exception:
            log.exception("an answer could not be paused")
            ready, self._unpausable = False, Unpausable.API
        dispatcher = self._services.dispatcher
        if not (ready and dispatcher.scheduler.still_wants_stopped(self._job) and self._reply.interrupt()):
            dispatcher.keep_running(self._job)

    async def _find_cut(self) -> bool:
        """True if the answer can be cut where it now stands."""
        continuation, backend = self._reply.continuation, self._backend
        assert backend
        if (
            continuation is None
            or self._reply.leg_first_token_s is None
            or not await self._reach_cut_point(continuation)
        ):
            return False
        in_thinking, checked_frames = not continuation.text, continuation.frames
        if in_thinking and not self._resumer.cuts_thinking(backend.engine):
            return False
        if unpausable := await self._resumer.check(backend.engine, continuation):
            if not in_thinking:  # else its text may yet be pausable
                self._unpausable = unpausable
            return False
        # The answer ran on during the check. The proof holds within the same part, and the margin.
        return (
            await self._reach_cut_point(continuation)
            and in_thinking == (not continuation.text)
            and continuation.frames - checked_frames < CONTEXT_MARGIN_TOKENS / 2
            and self._job.length.limit - continuation.tokens >= _MIN_TOKENS_LEFT
        )

    async def _reach_cut_point(self, continuation: Continuation) -> bool:
        while not continuation.at_cut_point():
            if continuation.final:
                self._unpausable = continuation.unpausable
                return False
            await self._reply.next_frames()
        return True
