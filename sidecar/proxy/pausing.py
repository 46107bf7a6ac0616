"""Stops one request's attempt when the scheduler asks, if that is safe."""

import asyncio
import logging

import httpx

from policies import events
from policies.decisions import Stop
from policies.estimates.cost_model import Served
from policies.job import Interruption
from sidecar.dispatcher import Dispatcher
from sidecar.engines.resumption import CONTEXT_MARGIN_TOKENS
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.unpausable import Unpausable
from sidecar.proxy.attempt import Attempt
from sidecar.proxy.request import Request
from sidecar.proxy.resuming import MIN_TOKENS_LEFT, PATIENCE_S

log = logging.getLogger("headway")

_SILENCE_S = 0.25  # taken for a tool call, on an engine that withholds them


class Pauser:
    def __init__(self, request: Request, dispatcher: Dispatcher) -> None:
        self.attempt: Attempt | None = None  # the latest
        self.how = Interruption.NONE  # it was last asked to stop
        self._request, self._dispatcher = request, dispatcher
        self._stopping: asyncio.Task[None] | None = None

    def stop(self, decision: Stop) -> None:
        self.how = decision.how
        self._stopping = asyncio.create_task(self._stop(decision.how))

    def abandon_stop(self) -> None:
        """The attempt has ended by itself."""
        if self._stopping:
            self._stopping.cancel()
            self._stopping = None

    async def account_for_cut(self) -> Served:
        """Call while the slot is still held. Returns what the attempt did."""
        request, job = self._request, self._request.job
        continuation, first_token_s = request.response.continuation, request.lifecycle.decoding_since_s
        if (
            continuation is None
            or first_token_s is None
            or job.state.started_s is None
            or self.attempt is None
        ):
            return Served(0, 0, whole=False)
        prefill_s = first_token_s - job.state.started_s
        decode_s = asyncio.get_running_loop().time() - first_token_s
        earlier_tokens = continuation.earlier_tokens
        continuation.cut(decode_s)
        await request.resumer.count_on(self.attempt.backend, continuation)
        prompt_tokens = job.prompt_tokens + earlier_tokens
        output_tokens = continuation.tokens - earlier_tokens
        return Served(prompt_tokens, output_tokens, prefill_s, decode_s, whole=False)

    async def _stop(self, how: Interruption) -> None:
        """Always answers the scheduler, which stops nothing else for that model until then."""
        request, dispatcher = self._request, self._dispatcher
        try:
            async with asyncio.timeout(PATIENCE_S):
                ready = not request.is_seen if how is Interruption.RESTART else await self._find_cut()
        except (httpx.HTTPError, TimeoutError):
            ready = False
        except Exception:
            log.exception("an answer could not be paused")
            ready, request.resumer.unpausable = False, Unpausable.API
        request.push_interruption()  # the check may have ruled a pause out
        wanted = ready and dispatcher.view.still_wants_stopped(request.job)
        if not (wanted and self.attempt and self.attempt.interrupt()):
            dispatcher.send(events.KeepRunning(request.job))

    async def _find_cut(self) -> bool:
        """True if the answer can be cut where it now stands."""
        request, attempt, resumer = self._request, self.attempt, self._request.resumer
        continuation = request.response.continuation
        if not (attempt and continuation):
            return False
        if resumer.verdict(attempt.backend.engine) is Unpausable.TEMPLATE:  # found since the attempt began
            return False
        if not await self._reach_cut_point(attempt, continuation):
            return False
        checked, checked_frames = continuation.words.trimmed(), continuation.frames
        if not any(checked):
            return resumer.may_repeat
        if unpausable := await resumer.check(attempt.backend.engine, checked):
            if checked.text:  # else its text may yet be pausable
                resumer.unpausable = unpausable
            return False
        # The answer ran on during the check. The proof holds within the same part, and the margin.
        return (
            await self._reach_cut_point(attempt, continuation)
            and bool(checked.text) == bool(continuation.words.trimmed().text)
            and continuation.frames - checked_frames < CONTEXT_MARGIN_TOKENS / 2
            and request.job.length.limit - continuation.tokens >= MIN_TOKENS_LEFT
        )

    async def _reach_cut_point(self, attempt: Attempt, continuation: Continuation) -> bool:
        """Inside a tool call no more words will come, so the cut goes back to the last of them."""
        request, loop = self._request, asyncio.get_running_loop()
        while not (request.lifecycle.decoding_since_s is not None and continuation.at_cut_point()):
            if continuation.final:
                request.resumer.unpausable = continuation.unpausable
                return False
            is_silent = request.job.progress.unkept_s(loop.time()) > _SILENCE_S
            if attempt.holds_a_call or (is_silent and attempt.backend.engine.withholds_calls):
                return continuation.can_be_cut()
            await attempt.next_frames(_SILENCE_S)
        return True
