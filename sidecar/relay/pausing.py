"""Stops one request's attempt when the scheduler asks, if that is safe, and prepares the next."""

import asyncio
import contextlib
import functools
import logging

import httpx
import orjson

from policies.decisions import Stop
from policies.job import Interruption, Job
from policies.rates import Served
from sidecar.backends.backend import Backend
from sidecar.backends.resuming import CONTEXT_MARGIN_TOKENS, resume_barrier
from sidecar.dialects import Dialect, Json
from sidecar.dialects.barriers import Barrier, barriers_in
from sidecar.dialects.splice import Splice
from sidecar.http.messages import RequestHead
from sidecar.http.upstream import UpstreamError
from sidecar.relay.bodies import Body
from sidecar.relay.reply import Reply
from sidecar.relay.services import Services

log = logging.getLogger("headway")

_PATIENCE_S = 3.0  # for the check and a place to cut; and again for counting tokens
_MIN_TOKENS_LEFT = 8


class Pauser:
    """The scheduler's view of a running answer."""

    def __init__(self, services: Services, job: Job, reply: Reply, body: Body) -> None:
        self._services = services
        self._job = job
        self._reply = reply
        self._body = body
        self._loop = asyncio.get_running_loop()
        self._backend: Backend | None = None
        self._path = ""
        self._barrier: Barrier | None = Barrier.API
        self._may_restart = self._may_cut_thinking = self._has_tools = False
        self._stopping: asyncio.Task[None] | None = None
        self._original_tokens: int | None = None

    def consider(self, head: RequestHead, dialect: Dialect, body: Json) -> None:
        """Decides what the request itself allows."""
        settings, job = self._services.settings, self._job
        tolerated = getattr(settings.classes, job.service_class).pause_despite
        self._path, splice = head.path, dialect.splice(head.path)
        if not self._services.dispatcher.scheduler.preempts:
            self._barrier = Barrier.OFF
        elif head.text(b"x-headway-preempt").lower() == "off":
            self._barrier = Barrier.OPTED_OUT
        else:
            self._may_restart = job.answers > 0 and dialect.is_repeatable(body)
            if splice is None:
                self._barrier = Barrier.API
            elif not dialect.streams(body):
                self._barrier = Barrier.NOT_STREAMED
            else:
                self._barrier = next((each for each in barriers_in(body) if each not in tolerated), None)
        if self._barrier is None:
            self._reply.splice = splice
            self._may_cut_thinking, self._has_tools = Barrier.THINKING in tolerated, bool(body.get("tools"))

    def running_on(self, backend: Backend) -> None:
        self._backend = backend
        if self._barrier is None and not backend.engine.resumes and not self._job.pauses:
            self._barrier, self._reply.splice = Barrier.API, None

    def produced_tokens(self, now_s: float) -> float:
        # A resumed leg has shown nothing until its own first frame, and is still reading its prompt.
        return (
            self._reply.meter.frames if self._reply.meter and self._reply.leg_first_frame_s is not None else 0
        )

    def interruption(self) -> Interruption:
        if self._backend is None or self._services.fleet.may_have_spare_slots(self._backend, self._job.lane):
            return Interruption.NONE
        if self._barrier is None and self._verdict() is not Barrier.TEMPLATE:
            return Interruption.PAUSE
        return Interruption.RESTART if self._may_restart and self._reply.meter is None else Interruption.NONE

    def barrier(self) -> Barrier | None:
        """Why the request was not pausable, as far as is known."""
        if self._job.pauses:
            return None
        splice = self._reply.splice
        if self._barrier or splice is None:
            return self._barrier or Barrier.API
        return Barrier.THINKING if splice.thinks() and not self._cuts_thinking() else self._verdict()

    def stop(self, decision: Stop) -> None:
        self._stopping = self._loop.create_task(self._stop(decision.how))

    def abandon_stop(self) -> None:
        """The attempt has ended by itself."""
        if self._stopping:
            self._stopping.cancel()
            self._stopping = None

    async def account_for_cut(self) -> Served:
        """Call while the slot is still held. Returns what the attempt did."""
        reply, splice, job = self._reply, self._reply.splice, self._job
        if splice is None or reply.meter is None or reply.leg_first_frame_s is None or job.started_s is None:
            return Served(0, 0, whole=False)
        prefill_s, decode_s = (
            reply.leg_first_frame_s - job.started_s,
            self._loop.time() - reply.leg_first_frame_s,
        )
        earlier_tokens, tokens = splice.earlier_tokens, splice.tokens
        with contextlib.suppress(httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                tokens = await self._count_tokens() or tokens
        splice.cut(tokens, decode_s)
        return Served(
            job.prompt_tokens + earlier_tokens, tokens - earlier_tokens, prefill_s, decode_s, whole=False
        )

    async def resumed_body(self) -> bytes:
        """For an attempt after a pause. Raises UpstreamError if the answer might start again instead."""
        splice = self._reply.splice
        assert splice
        if self._verdict() is not None:  # the server has been away since the check, and may have changed
            barrier: Barrier | None = Barrier.UNCHECKED
            with contextlib.suppress(httpx.HTTPError):
                barrier = await self._check(splice)
            if barrier:
                raise UpstreamError("can no longer resume this answer, which was paused")
        return orjson.dumps(splice.resumed(self._request))

    @functools.cached_property
    def _request(self) -> Json:
        """Kept from the first check on, so that the request which is resumed is the one that was checked."""
        return self._body.parsed()

    async def _stop(self, how: Interruption) -> None:
        """Always answers the scheduler, which asks nothing more of the lane until then."""
        try:
            async with asyncio.timeout(_PATIENCE_S):
                ready = self._reply.meter is None if how is Interruption.RESTART else await self._find_cut()
        except (httpx.HTTPError, TimeoutError):
            ready = False
        except Exception:
            log.exception("an answer could not be paused")
            ready, self._barrier = False, Barrier.API
        dispatcher = self._services.dispatcher
        if not (ready and dispatcher.scheduler.still_wants_stopped(self._job) and self._reply.interrupt()):
            dispatcher.keep_running(self._job)

    async def _find_cut(self) -> bool:
        """True if the answer can be cut where it now stands."""
        splice = self._reply.splice
        if splice is None or self._reply.leg_first_frame_s is None or not await self._reach_seam(splice):
            return False
        in_thinking, checked_frames = not splice.text, splice.frames
        if in_thinking and not self._cuts_thinking():
            return False
        if barrier := await self._check(splice):
            if not in_thinking:  # else its text may yet be pausable
                self._barrier = barrier
            return False
        # The answer ran on during the check. The proof holds within the same part, and the margin.
        return (
            await self._reach_seam(splice)
            and in_thinking == (not splice.text)
            and splice.frames - checked_frames < CONTEXT_MARGIN_TOKENS / 2
            and self._job.length.limit - splice.tokens >= _MIN_TOKENS_LEFT
        )

    async def _reach_seam(self, splice: Splice) -> bool:
        while not splice.at_seam():
            if splice.final:
                self._barrier = splice.barrier
                return False
            await self._reply.next_frames()
        return True

    async def _check(self, splice: Splice) -> Barrier | None:
        assert self._backend
        engine, has_thinking = self._backend.engine, bool(splice.thinking)
        barrier = await resume_barrier(engine, self._path, self._request, splice)
        if barrier is Barrier.TEMPLATE and has_thinking:  # it may do for answers that have none
            return Barrier.THINKING
        if barrier in (None, Barrier.TEMPLATE):
            engine.remember_template(self._template_key(), barrier)
        return barrier

    def _cuts_thinking(self) -> bool:
        return self._may_cut_thinking and self._backend is not None and self._backend.engine.resumes_thinking

    async def _count_tokens(self) -> int | None:
        """Frames undercount, since an engine holds back half a character or what may begin a stop string."""
        splice, backend = self._reply.splice, self._backend
        assert splice and backend
        plain = splice.text.isascii() and "<" not in splice.text and not splice.thinking
        if plain and not backend.engine.counts_without_a_slot:
            return None
        body = self._request
        with_text = await backend.engine.count_prompt(self._path, splice.resumed(body))
        self._original_tokens = self._original_tokens or await backend.engine.count_prompt(self._path, body)
        return max(with_text - self._original_tokens, 1) if with_text and self._original_tokens else None

    def _template_key(self) -> tuple[str, bool]:
        return self._job.model, self._has_tools

    def _verdict(self) -> Barrier | None:
        return (
            self._backend.engine.template_verdict(self._template_key())
            if self._backend
            else Barrier.UNCHECKED
        )
