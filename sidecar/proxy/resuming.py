"""Carries one request's answer on from where it was paused or broke off, if that is safe."""

import asyncio
import contextlib
import functools
from collections.abc import Container, Hashable

import httpx

from policies.job import Job
from sidecar.engines.base import Call, Engine
from sidecar.engines.resumption import Resumption, find_resumption
from sidecar.fleet.backend import Backend
from sidecar.http.messages import RequestHead
from sidecar.http.upstream import UpstreamError
from sidecar.protocols import Codec, Json
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import as_json, objects_in, stop_strings, token_limit
from sidecar.protocols.splitting import TRANSFER_FIELD
from sidecar.protocols.unpausable import Unpausable, asks_for_logprobs, unpausable_reasons
from sidecar.proxy.bodies import Body
from sidecar.proxy.response import Response

PATIENCE_S = 3.0  # for the check and a place to cut; and again for counting tokens
MIN_TOKENS_LEFT = 8
_PROMPT_FIELDS = frozenset({"messages", "input", "prompt", "system", "tools"})
_OF_THE_MODEL = (Unpausable.TEMPLATE, Unpausable.THINKING)


class CannotResume(UpstreamError):
    """No sign that the backend is unwell."""


class Resumer:
    def __init__(self, job: Job, response: Response, body: Body) -> None:
        self.unpausable: Unpausable | None = Unpausable.API
        self.has_tools = False
        self.may_repeat = False  # it may run again whole, if its client has seen no words
        self._job, self._response, self._body = job, response, body
        self._path = ""
        self._continuation: Continuation | None = None
        self._settings: Json = {}  # the rest of a parsed body is too large to keep
        self._token_limit: int | None = None
        self._is_unstreamed = False
        self._resumption: Resumption | None = None  # what the latest check found
        self._original_tokens: int | None = None
        self._began_on: Backend | None = None
        self._cut_on: Backend | None = None  # which checked and counted the words so far

    def consider(self, head: RequestHead, codec: Codec, body: Json, tolerated: Container[Unpausable]) -> None:
        """Decides what the request itself allows."""
        self._path, continuation = head.path, codec.continuation(head.path)
        self._token_limit = token_limit(body, codec.limit_fields)
        self._is_unstreamed = not codec.streams(body)
        if head.text(b"x-headway-preempt").lower() == "off":
            self.unpausable = Unpausable.OPTED_OUT
        elif continuation is None or not continuation.fits(body):
            self.unpausable = Unpausable.API
        elif self._body.from_worker:
            self.unpausable = Unpausable.CONTEXT
        else:
            self.unpausable = next((each for each in unpausable_reasons(body) if each not in tolerated), None)
            if self._is_unstreamed and not self._is_worth_assembling(body):
                self.unpausable = self.unpausable or Unpausable.NOT_STREAMED
        if continuation and self.unpausable is None:
            self._continuation, continuation.stops = continuation, stop_strings(body)
            self._settings = {key: body[key] for key in body.keys() - _PROMPT_FIELDS}
            self.has_tools = bool(continuation.call_marker and body.get("tools"))

    def begin_on(self, backend: Backend) -> Call | None:
        """For the answer's start. Returns what to send, unless the client's own body will do."""
        self._began_on, engine, response = backend, backend.engine, self._response
        response.continuation = None if self._why_not_on(engine) else self._continuation
        if response.continuation:
            response.continuation.avoids_brackets = self.has_tools and engine.takes_a_bracket_for_a_call
        if not self._is_unstreamed:
            return None
        self._job.streams = assembles = bool(response.continuation and as_json(self._request.body))
        response.assemble_with(functools.partial(engine.unstreamed_reply, self._path) if assembles else None)
        return self._request if assembles else None

    def give_up(self) -> None:
        """From now on the request goes as the client wrote it."""
        self._continuation, self.unpausable = None, self.unpausable or Unpausable.NOT_STREAMED

    def why_never_paused(self) -> Unpausable | None:
        """As far as is known. None if it was paused, or could have been."""
        if self._job.state.pauses:
            return None
        if self.unpausable or self._began_on is None:
            return self.unpausable or Unpausable.UNCHECKED
        engine = (self._cut_on or self._began_on).engine
        if (continuation := self._response.continuation) is None:
            return self._why_not_on(engine) or Unpausable.API
        return self.verdict(engine, thinks=continuation.thinks())

    def is_over(self) -> bool:
        """The client has all of the answer, or all that its limit allows."""
        if (continuation := self._response.continuation) is None:
            return False
        continuation.catch_up()
        at_limit = self._token_limit is not None and continuation.tokens >= self._token_limit
        return continuation.finished or (at_limit and not continuation.final)

    def could_go_on(self, source: Backend, target: Backend) -> bool:
        """As far as can be told without asking `target`."""
        continuation, engine = self._response.continuation, target.engine
        if not (continuation and continuation.can_be_cut()):
            return False
        words = continuation.words.trimmed()
        return (
            engine.can_resume_from(source.engine, self._path)
            and not engine.why_not_resumed(self._path, self._settings)
            and self.verdict(engine, thinks=bool(words.thinking)) is not Unpausable.TEMPLATE
        )

    def verdict(self, engine: Engine, *, thinks: bool = False) -> Unpausable | None:
        """A failed check may be a request's own doing, so it counts only against its tenant's like ones."""
        shared, own = self._verdict_keys(thinks=thinks)
        verdict = engine.template_verdict(own)
        return engine.template_verdict(shared) if verdict is Unpausable.UNCHECKED else verdict

    async def check(self, engine: Engine, words: Words) -> Unpausable | None:
        """Raises httpx.HTTPError."""
        assert self._continuation
        found = await find_resumption(engine, self._request, self._continuation, words)
        unpausable, self._resumption = (None, found) if isinstance(found, Resumption) else (found, None)
        if unpausable is None or unpausable in _OF_THE_MODEL:
            shared, own = self._verdict_keys(thinks=bool(words.thinking))
            for key in (own,) if unpausable else (own, shared):
                engine.remember_template(key, unpausable)
        return unpausable

    async def count_on(self, backend: Backend, continuation: Continuation) -> None:
        """Frames undercount, since an engine holds back half a character, or the start of a tag."""
        self._cut_on, engine, words = backend, backend.engine, continuation.words.trimmed()
        is_plain = words.text.isascii() and "<" not in words.text and not words.thinking
        frames_will_do = is_plain and not (
            self.has_tools or continuation.stops or engine.counts_without_a_slot
        )
        if frames_will_do or not any(words) or self._resumption is None:
            return
        with contextlib.suppress(httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                with_words = await engine.count_prompt(*self._resumption.renderable(words))
                original = self._original_tokens or await engine.count_prompt(*self._resumption.renderable())
                self._original_tokens = original
                if with_words and original:
                    continuation.earlier_tokens = max(with_words - original, 1)

    async def resume_on(self, backend: Backend) -> Call | None:
        """As `begin_on`, for the rest of the answer. Raises CannotResume if that might start again."""
        continuation, engine = self._response.continuation, backend.engine
        assert continuation and self._began_on
        if not self.could_go_on(self._began_on, backend):
            raise CannotResume("cannot carry on this answer")
        words, moved = continuation.words.trimmed(), backend is not self._cut_on
        if not any(words):
            continuation.expect()
            return self._request if self._is_unstreamed else None
        # A server that has been away since the check may have changed.
        is_checked = self._resumption is not None and self._resumption.engine is engine
        if moved or not is_checked or self.verdict(engine, thinks=bool(words.thinking)) is not None:
            unpausable: Unpausable | None = Unpausable.UNCHECKED
            with contextlib.suppress(httpx.HTTPError):
                unpausable = await self.check(engine, words)
            if unpausable:
                raise CannotResume(f"cannot carry on this answer ({unpausable})")
        if moved:
            self._original_tokens = None  # its template may differ
            await self.count_on(backend, continuation)
        resumption, self._resumption = self._resumption, None  # it holds only for words like these
        assert resumption
        with contextlib.suppress(httpx.HTTPError):
            if call := await resumption.begin(words):
                return call
        raise CannotResume("would not tokenise this answer")

    def _verdict_keys(self, *, thinks: bool) -> tuple[Hashable, Hashable]:
        shared = self._job.model, self._path, self.has_tools, thinks
        return shared, (shared, self._job.tenant, hash(frozenset(self._settings)))

    def _is_worth_assembling(self, body: Json) -> bool:
        is_short = self._token_limit is not None and self._token_limit <= MIN_TOKENS_LEFT
        # llama-server repeats a client's own unfinished turn in a whole reply, and not in a stream.
        is_prefilled = any(turn.get("role") == "assistant" for turn in objects_in(body, "messages")[-1:])
        would_differ = is_prefilled or asks_for_logprobs(body)
        return not (is_short or would_differ) and isinstance(body.get("stream"), bool | None)

    def _why_not_on(self, engine: Engine) -> Unpausable | None:
        if unpausable := engine.why_not_resumed(self._path, self._settings):
            return unpausable
        if self._is_unstreamed and not engine.streams_all_of_a_reply:
            return Unpausable.NOT_STREAMED
        return Unpausable.TEMPLATE if self.verdict(engine) is Unpausable.TEMPLATE else None

    @functools.cached_property
    def _request(self) -> Call:
        """Kept from its first use on, so that the request which is resumed is the one that was checked."""
        assert self._continuation
        # `Outgoing` takes this field of a `Call` for ours, so the client's must not get into one.
        body = {key: value for key, value in self._body.parsed().items() if key != TRANSFER_FIELD}
        return Call(self._path, self._continuation.streamed(body) if self._is_unstreamed else body)
