"""Runs one request on a backend, and again after a pause or a fault, until the client has an answer."""

import asyncio
from collections.abc import AsyncIterator, Callable, Set
from http import HTTPStatus

from policies.decisions import Decision, Refuse, Stop
from policies.job import Job, Outcome, Phase
from sidecar.fleet.backend import Backend
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers
from sidecar.http.upstream import Unreachable, UpstreamError, UpstreamTimeout
from sidecar.protocols import Codec, Json
from sidecar.protocols.objects import Reference, made_in
from sidecar.protocols.splitting import may_split
from sidecar.proxy.bodies import Body
from sidecar.proxy.errors import Refused
from sidecar.proxy.outgoing import Handoff, Outgoing
from sidecar.proxy.pausing import Pauser
from sidecar.proxy.prefill import Prefill
from sidecar.proxy.priority import engine_priority
from sidecar.proxy.response import Interrupted, Reply
from sidecar.proxy.resuming import CannotResume, Resumer
from sidecar.proxy.retry import Fault, RetryState
from sidecar.proxy.services import Services

# Ollama and vLLM answer 500 when the process that holds the model has died.
_WORTH_RETRYING = frozenset({429, 500, 502, 503, 504, 529})
_NOWHERE: Set[str] = frozenset()


class Rejected(UpstreamError):
    """The backend's own error, kept from the client because the request is to move."""


class Attempts:
    def __init__(
        self,
        services: Services,
        job: Job,
        exchange: Exchange,
        codec: Codec,
        body: Body,
        own_headers: Callable[[], Headers],
    ) -> None:
        self._services, self._job, self._codec, self._body = services, job, codec, body
        self._head = exchange.head
        self._endpoints = services.dispatcher.scheduler.pool.endpoints
        self._loop = asyncio.get_running_loop()
        self._decision: asyncio.Future[Decision] = self._loop.create_future()
        self._next_on: Set[str] = _NOWHERE  # where it may go, once the running attempt has been given up
        self._suspects: list[Backend] = []  # they gave errors that the request itself may have caused
        self._receiving_kv = False  # the running leg carries a handoff, and has yet to show that it worked
        self.prefill = Prefill(services, job, exchange.head, self._suspects)
        self.backend: Backend | None = None
        self.queue_s: float | None = None  # until the start of the attempt on which the answer began
        self.reply = Reply(exchange, codec, own_headers, self)
        self.moves = RetryState(
            job, services.retry_budget, services.fleet.backends, services.dispatcher.scheduler.pool
        )
        self._resumer = Resumer(job, self.reply, body)
        job.progress = self.pauser = Pauser(services, job, self.reply, self._resumer)

    def prepare(self, body: Json, salt: str | None, owner_mark: str) -> None:
        services = self._services
        self._outgoing = Outgoing(self._head, self._body, body, salt)
        self._owner_mark, self._collection = owner_mark, made_in(self._head.path, body)
        self.reply.seeks_id = self._collection is not None
        self._repeatable = self._codec.is_repeatable(body)
        if services.dispatcher.scheduler.preempts or len(services.fleet.backends) > 1:
            self._resumer.consider(self._head, self._codec, body, services.settings)
        self.pauser.consider(repeatable=self._repeatable)
        if services.dispatcher.scheduler.pool.has_prefill_pool and self._job.only_on is None:
            self._job.may_split = not self._body.summary and may_split(self._head.path, body)
        services.retry_budget.note_request(self._loop.time())

    def start_at_once(self) -> bool:
        return self._services.dispatcher.start_at_once(self._job, self._on_decision)

    def submit(self) -> None:
        self._services.dispatcher.submit(self._job, self._on_decision)

    async def run(self) -> Outcome:
        """Raises Refused, or the UpstreamError of the last attempt."""
        while True:
            backend = await self._turn()
            try:
                return await self._attempt(backend)
            except Interrupted:
                served = await self.pauser.account_for_cut()
                self._await_next_turn()
                self._services.dispatcher.stopped(self._job, served)
                self.reply.begin_leg()  # only now, since the scheduler prices a pause by this leg's tokens
            except UpstreamError as error:
                if outcome := self._recover(backend, error):
                    return outcome

    def close(self) -> None:
        """Breaks the cycles between a request's parts, which would keep its body until a collection."""
        self._job.progress = None
        self.reply.detach()

    # The reply calls these.

    def on_status(self, status: int) -> bool:
        assert self.backend
        if self._receiving_kv:
            if status != HTTPStatus.OK:
                raise Rejected(f"answered {status}")
            return True
        if status >= 400 and self._moves_after(self.backend, status):
            raise Rejected(f"answered {status}")
        may_move = status == 200 and self.reply.meter is None and len(self._endpoints) > 1
        return may_move and bool(self._options(self.backend, sent=True))

    def on_error_frame(self) -> None:
        assert self.backend
        if self._receiving_kv or self._moves_after(self.backend, HTTPStatus.INTERNAL_SERVER_ERROR):
            raise Rejected("ended its stream with an error")

    def on_first_token(self) -> None:
        # The scheduler's answer may start or stop other requests, which must not happen inside a parser.
        if self._receiving_kv:
            self._receiving_kv = False
            self._loop.call_soon(self.prefill.transferred)
        if self._job.streams:
            self._loop.call_soon(self._report_first_token, self._decision)

    def on_reply_id(self, reply_id: str) -> None:
        assert self.backend and self._collection
        key = Reference(reply_id, self._collection).key
        self._services.fleet.affinity.remember(key, self.backend.name, self._owner_mark)

    def _report_first_token(self, turn: asyncio.Future[Decision]) -> None:
        if turn is self._decision and self._job.phase is Phase.RUNNING:
            self._services.dispatcher.first_token(self._job)
            if not self.moves.failovers:  # else this backend has yet to pass the place of the error
                self._blame_suspects()

    def _moves_after(self, backend: Backend, status: int) -> bool:
        """Engines answer 500 to some bad requests, so it counts against one only if another does better."""
        retries = self._services.settings.retries
        if status == HTTPStatus.INTERNAL_SERVER_ERROR and retries.max_retries and retries.budget:
            self._suspects.append(backend)
        else:
            self._services.fleet.report_status(backend, status)
        moves = status in _WORTH_RETRYING and self._claim_move(backend, sent=True)
        if not moves:
            self._suspects.clear()
        return moves

    def _blame_suspects(self) -> None:
        while self._suspects:
            self._services.fleet.report_status(self._suspects.pop(), HTTPStatus.INTERNAL_SERVER_ERROR)

    def _on_decision(self, decision: Decision) -> None:
        if isinstance(decision, Stop):
            self.pauser.stop(decision)
        elif not self._decision.done():  # else the client has just left, and the request is about to settle
            self._decision.set_result(decision)

    def _await_next_turn(self) -> None:
        self._decision, self._next_on = self._loop.create_future(), _NOWHERE

    async def _turn(self) -> Backend:
        fresh = self.reply.meter is None
        if fresh:
            self.backend = self.queue_s = None
        decision = await self._decision
        if fresh:
            self.queue_s = self._loop.time() - self._job.arrival_s
        if isinstance(decision, Refuse):
            raise Refused(decision)
        self.backend = backend = self._services.fleet.dispatched_to(self._job.assignments[0])
        if fresh:
            self._resumer.begin_on(backend)
        self.pauser.running_on(backend)
        self.prefill.note_start()
        return backend

    async def _attempt(self, backend: Backend) -> Outcome:
        resumed = None
        if self.reply.meter:
            resumed = await self._resumer.body_for(backend)
            if self._resumer.is_over():  # by this backend's count
                return self.reply.close()
        handoff = await self.prefill.run(self._outgoing) if len(self._job.assignments) > 1 else None
        priority = engine_priority(self._job, backend, self._services.dispatcher.scheduler)
        try:
            if handoff and (outcome := await self._decode(backend, priority, handoff)):
                return outcome
            return await self._send(backend, *self._outgoing.to(backend, priority, resumed))
        except UpstreamError:
            if handoff:
                self.prefill.excuse()
            raise
        finally:
            self.pauser.abandon_stop()

    async def _decode(self, backend: Backend, priority: int | None, handoff: Handoff) -> Outcome | None:
        """None if the same backend is to have the plain request, which shows whose fault it was."""
        headers, content = self._outgoing.to_decode(backend, priority, handoff)
        self._receiving_kv = True
        self.reply.hold_preamble()
        try:
            outcome = await self._send(backend, headers, _only_once(content))
            if self._receiving_kv:
                self.prefill.transferred()
            return outcome
        except UpstreamError as error:
            if self.reply.meter or isinstance(error, Unreachable) or self._leaves(backend, error):
                raise
            self.prefill.not_transferred(backend, error)
            self.reply.begin_leg()
            return None
        finally:
            self._receiving_kv = False

    def _leaves(self, decoder: Backend, error: UpstreamError) -> bool:
        """One that broke off or fell silent is given up, if another decoder can take the request."""
        backends = self._services.fleet.backends
        others = (backends[name] for name in self._options(decoder, sent=True))
        return (
            not isinstance(error, Rejected)
            and any(not each.only_prefills and not each.problem for each in others)
            and self._claim_move(decoder, sent=True)
        )

    async def _send(self, backend: Backend, headers: Headers, body: bytes | AsyncIterator[bytes]) -> Outcome:
        await backend.client.request(self._head.method, self._head.target, headers, body, self.reply)
        backend.answered()
        if (outcome := self.reply.finish()) is Outcome.COMPLETED and self._suspects:
            self._blame_suspects()
        return outcome

    def _recover(self, backend: Backend, error: UpstreamError) -> Outcome | None:
        """None if the request is to run again. Raises `error` if it cannot."""
        reply, sent = self.reply, not isinstance(error, Unreachable | CannotResume)
        # A lone backend's own stream passes as it is, even if it breaks at the very end.
        may_mend = bool(self._job.pauses or self.moves.failovers) or len(self._services.fleet.backends) > 1
        over = may_mend and reply.meter is not None and self._resumer.is_over()
        moves = not over and (bool(self._next_on) or self._claim_move(backend, sent=sent))
        if not isinstance(error, Rejected | CannotResume):
            self._services.fleet.report_failure(backend, error)
        self.pauser.abandon_stop()  # that may have asked for one
        if over:
            return reply.close()
        if not moves:
            raise error
        if reply.meter is None:
            self.moves.retries.append(_fault_of(error))
        else:
            assert reply.continuation
            self.moves.failovers += 1
            now_s = self._loop.time()
            reply.continuation.cut(now_s - (reply.leg_first_token_s or now_s))
        self._job.only_on = frozenset(self._next_on)
        self._await_next_turn()
        reply.begin_leg()
        self._services.dispatcher.requeue(self._job)
        return None

    def _options(self, backend: Backend, *, sent: bool) -> set[str]:
        def suits(other: Backend) -> bool:
            if self.reply.meter:
                return self._resumer.could_go_on(backend, other)
            return self._repeatable or not sent

        return self.moves.options(backend, self._services.settings.retries, suits)

    def _claim_move(self, backend: Backend, *, sent: bool) -> bool:
        """Spends a retry from the budget if the request can go elsewhere."""
        settings, options = self._services.settings.retries, self._options(backend, sent=sent)
        if options and (not sent or self.moves.afford(backend, settings, self._loop.time())):
            self._next_on = options
        return bool(self._next_on)


async def _only_once(content: bytes) -> AsyncIterator[bytes]:
    """The client sends bytes again if a kept-alive connection closes on them, but never a stream."""
    yield content


def _fault_of(error: UpstreamError) -> Fault:
    kinds = {Unreachable: Fault.UNREACHABLE, Rejected: Fault.REJECTED, UpstreamTimeout: Fault.TIMEOUT}
    return kinds.get(type(error), Fault.BROKEN)
