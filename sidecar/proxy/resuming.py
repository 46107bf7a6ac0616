"""Carries one request's answer on from where it was paused or broke off, if that is safe."""

import asyncio
import contextlib
import functools
from collections.abc import Container

import httpx

from policies.job import Job
from sidecar.engines.base import Engine
from sidecar.engines.resume_check import why_not_resumable
from sidecar.fleet.backend import Backend
from sidecar.http.messages import RequestHead
from sidecar.http.upstream import UpstreamError
from sidecar.protocols import Codec, Json
from sidecar.protocols.continuation import Continuation
from sidecar.protocols.reading import token_limit
from sidecar.protocols.unpausable import Unpausable, unpausable_reasons
from sidecar.proxy.bodies import Body
from sidecar.proxy.response import Response

PATIENCE_S = 3.0  # for the check and a place to cut; and again for counting tokens


class CannotResume(UpstreamError):
    """No sign that the backend is unwell."""


class Resumer:
    def __init__(self, job: Job, response: Response, body: Body) -> None:
        self.unpausable: Unpausable | None = Unpausable.API
        self._job, self._response, self._body = job, response, body
        self._path = ""
        self._continuation: Continuation | None = None
        self._token_limit: int | None = None
        self._may_cut_thinking = self._has_tools = False
        self._original_tokens: int | None = None
        self._began_on: Backend | None = None
        self._cut_on: Backend | None = None  # which checked and counted the text so far

    def consider(self, head: RequestHead, codec: Codec, body: Json, tolerated: Container[Unpausable]) -> None:
        """Decides what the request itself allows."""
        self._path, continuation = head.path, codec.continuation(head.path)
        if head.text(b"x-headway-preempt").lower() == "off":
            self.unpausable = Unpausable.OPTED_OUT
        elif continuation is None or codec.has_an_effect(body):
            self.unpausable = Unpausable.API
        elif not codec.streams(body):
            self.unpausable = Unpausable.NOT_STREAMED
        elif self._body.from_worker:
            self.unpausable = Unpausable.CONTEXT
        else:
            self.unpausable = next((each for each in unpausable_reasons(body) if each not in tolerated), None)
        if self.unpausable is None:
            self._continuation, self._token_limit = continuation, token_limit(body, codec.limit_fields)
            self._may_cut_thinking = Unpausable.THINKING in tolerated
            self._has_tools = bool(body.get("tools"))

    def begin_on(self, backend: Backend) -> None:
        self._began_on = backend
        self._response.continuation = self._continuation if backend.engine.resumes else None

    def why_never_paused(self) -> Unpausable | None:
        """As far as is known. None if it was paused, or could have been."""
        if self._job.state.pauses:
            return None
        if self.unpausable or self._began_on is None:
            return self.unpausable or Unpausable.UNCHECKED
        if (continuation := self._response.continuation) is None:
            return Unpausable.API
        engine = (self._cut_on or self._began_on).engine
        if continuation.thinks() and not self.cuts_thinking(engine):
            return Unpausable.THINKING
        return self.verdict(engine)

    def is_over(self) -> bool:
        """The client has all of the answer, or all that its limit allows."""
        if (continuation := self._response.continuation) is None:
            return False
        continuation.catch_up()
        at_limit = self._token_limit is not None and continuation.tokens >= self._token_limit
        return continuation.finished or (at_limit and not continuation.final)

    def could_go_on(self, source: Backend, target: Backend) -> bool:
        """As far as can be told without asking `target`."""
        if (continuation := self._response.continuation) is None:
            return False
        continuation.catch_up()
        engine, cut_point = target.engine, continuation.back_at_cut_point()
        return (
            not continuation.final
            and engine.can_resume_from(source.engine, self._path)
            and (bool(cut_point.text) or not cut_point.thinking or self.cuts_thinking(engine))
            and self.verdict(engine) is not Unpausable.TEMPLATE
        )

    def cuts_thinking(self, engine: Engine) -> bool:
        return self._may_cut_thinking and engine.resumes_thinking

    def verdict(self, engine: Engine) -> Unpausable | None:
        return engine.template_verdict((self._job.model, self._has_tools))

    async def check(self, engine: Engine, continuation: Continuation) -> Unpausable | None:
        """Raises httpx.HTTPError."""
        unpausable = await why_not_resumable(engine, self._path, self._request, continuation)
        if unpausable is Unpausable.TEMPLATE and continuation.thinking:
            return Unpausable.THINKING  # the template may do for answers that have none
        if unpausable in (None, Unpausable.TEMPLATE):
            engine.remember_template((self._job.model, self._has_tools), unpausable)
        return unpausable

    async def count_on(self, backend: Backend, continuation: Continuation) -> None:
        """Frames undercount, since an engine holds back half a character or what may begin a stop string."""
        self._cut_on, engine = backend, backend.engine
        plain = continuation.text.isascii() and "<" not in continuation.text and not continuation.thinking
        if plain and not engine.counts_without_a_slot:
            return
        with contextlib.suppress(httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                with_text = await engine.count_prompt(self._path, self._resumed(engine, continuation))
                original = self._original_tokens or await engine.count_prompt(self._path, self._request)
                self._original_tokens = original
                if with_text and original:
                    continuation.earlier_tokens = max(with_text - original, 1)

    async def body_for(self, backend: Backend) -> Json | None:
        """None if the client's own body will do. Raises CannotResume if the answer might start again."""
        continuation, engine = self._response.continuation, backend.engine
        assert continuation
        cut_point, moved = continuation.back_at_cut_point(), backend is not self._cut_on
        if not (cut_point.text or cut_point.thinking):
            return None
        # A server that has been away since the check may have changed.
        if moved or self.verdict(engine) is not None:
            unpausable: Unpausable | None = Unpausable.UNCHECKED
            with contextlib.suppress(httpx.HTTPError):
                unpausable = await self.check(engine, cut_point)
            if unpausable:
                raise CannotResume(f"cannot carry on this answer ({unpausable})")
        if moved:
            self._original_tokens = None  # its template may differ
            await self.count_on(backend, continuation)
        return self._resumed(engine, continuation)

    def _resumed(self, engine: Engine, continuation: Continuation) -> Json:
        return engine.continuation(continuation.back_at_cut_point().resumed(self._request))

    @functools.cached_property
    def _request(self) -> Json:
        """Kept from the first check on, so that the request which is resumed is the one that was checked."""
        return self._body.parsed()
