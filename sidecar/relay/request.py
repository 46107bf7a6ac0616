"""A request that queues: read it, wait, run attempts until one answers, and settle exactly once."""

import asyncio
import logging

from policies.decisions import Decision, Refuse, Stop
from policies.job import Job, Outcome, Phase
from policies.length import default_length
from sidecar.backends.backend import Backend
from sidecar.dialects import Dialect, Json, Work
from sidecar.forecaster import Estimate
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError
from sidecar.http.upstream import Unreachable, UpstreamError
from sidecar.relay.bodies import Body
from sidecar.relay.classifier import allowed_s
from sidecar.relay.errors import Refused, outcome_of
from sidecar.relay.identity import Caller, request_id, require_admin
from sidecar.relay.passthrough import pass_through, upstream_headers
from sidecar.relay.pausing import Pauser
from sidecar.relay.record import Record, milliseconds
from sidecar.relay.reply import Interrupted, Reply
from sidecar.relay.services import Services
from sidecar.relay.tally import Tally

log = logging.getLogger("headway")

_MAX_UNLOAD_BYTES = 256


class QueuedRequest:
    def __init__(self, services: Services, exchange: Exchange, dialect: Dialect) -> None:
        self._services = services
        self._exchange = exchange
        self._dialect = dialect
        self._loop = asyncio.get_running_loop()
        self._body = Body(services.budget)
        self._reply = Reply(exchange, dialect, self._own_headers)
        self._job = Job(id=request_id(exchange.head), arrival_s=self._loop.time(), tenant="")
        self._job.progress = self._pauser = Pauser(services, self._job, self._reply, self._body)
        self._decision: asyncio.Future[Decision] = self._loop.create_future()
        self._owner = ""
        self._keyed = services.directory.keyed  # a reload must not turn its key into one to forward
        self._unforecast: Work | None = None
        self._backend: Backend | None = None
        self._queue_s: float | None = None
        self._estimate: Estimate | None = None

    async def run(self) -> None:
        outcome, error = Outcome.CANCELLED, None
        try:
            outcome = await self._answer()
        except asyncio.CancelledError:
            outcome = self._reply.outcome_on_leaving()
            if self._services.shutting_down:
                outcome, error = Outcome.SHUT_DOWN, HttpError(503, "the proxy is shutting down", 1)
            raise
        except HttpError as refusal:
            outcome, error = outcome_of(refusal), refusal
        except UpstreamError as failure:
            assert self._backend
            outcome, error = (
                Outcome.BACKEND_FAILED,
                HttpError(failure.status, f"{self._backend.name} {failure}"),
            )
        except Exception:
            log.exception("a request failed inside the proxy")
            outcome, error = Outcome.INTERNAL_ERROR, HttpError(500, "internal error; the log has the cause")
        finally:
            self._settle(outcome, error)

    async def _answer(self) -> Outcome:
        services, exchange = self._services, self._exchange
        caller = services.directory.identify(exchange.head, exchange.peer)
        self._check_head(caller)
        body = await self._body.read(exchange, lambda: services.dispatcher.make_room(self._job))
        if self._dialect.passes_at_once(body):
            require_admin(caller)
            return await self._unload()
        self._submit(services.directory.named_by_body(caller, body), body)
        del body  # a second copy of the prompt, which a waiting request does not need
        return await self._run_attempts()

    async def _run_attempts(self) -> Outcome:
        dispatcher, fleet, job = self._services.dispatcher, self._services.fleet, self._job
        retries = len(fleet.backends) - 1
        while True:
            backend = await self._turn()
            try:
                return await self._attempt(backend)
            except Interrupted:
                served = await self._pauser.account_for_cut()
                self._decision = self._loop.create_future()
                dispatcher.stopped(job, served)
                self._reply.begin_leg()
            except UpstreamError as error:
                fleet.report_failure(backend, error)
                self._pauser.abandon_stop()  # that may have asked for one
                if not (isinstance(error, Unreachable) and retries and fleet.ready and not job.pauses):
                    raise
                retries -= 1
                self._decision = self._loop.create_future()
                dispatcher.decline(job)

    def _check_head(self, caller: Caller) -> None:
        """Refuses a request before its body is sent, when the headers settle the matter."""
        exchange, job = self._exchange, self._job
        job.tenant, job.terms, job.body_bytes = caller.tenant, caller.terms, exchange.head.content_length or 0
        if (budget_s := allowed_s(exchange.head)) is not None:
            job.deadline_s = job.arrival_s + budget_s
        service_class = self._services.classifier.classify(exchange, caller, None)
        job.service_class = service_class or caller.service_class
        may_be_unload = self._dialect.name == "ollama" and 0 < job.body_bytes <= _MAX_UNLOAD_BYTES
        if exchange.body_complete or may_be_unload or service_class is None or caller.unnamed_delegate:
            return
        self._services.budget.check_size(job.body_bytes)
        if refusal := self._services.dispatcher.scheduler.refusal(job, job.arrival_s):
            raise Refused(refusal)

    async def _unload(self) -> Outcome:
        fleet = self._services.fleet
        self._backend, self._queue_s = fleet.default_backend(), 0.0
        await pass_through(self._exchange, self._backend, self._body.raw, keyed=self._keyed)
        fleet.check_soon(self._backend)
        return Outcome.COMPLETED

    def _submit(self, caller: Caller, body: Json) -> None:
        services, exchange, job = self._services, self._exchange, self._job
        work = self._dialect.read(body)
        job.arrival_s = self._loop.time()  # a slow upload earns no place in the queue
        job.tenant, job.terms, self._owner = caller.tenant, caller.terms, caller.owner
        job.service_class = services.classifier.classify(exchange, caller, work) or caller.service_class
        job.model, job.lane = work.prompt.model, services.fleet.lane(work)
        job.session = services.directory.session(exchange.head, job.tenant, work)
        job.prompt_tokens, job.answers, job.body_bytes = work.prompt_tokens, work.answers, len(self._body.raw)
        job.length = default_length(work.prompt.token_limit)

        scheduler = services.dispatcher.scheduler
        if work.answers and work.prompt.turns and scheduler.policy.uses_size:
            self._unforecast = work
            if scheduler.starts_at_once(job):
                self._loop.call_soon(self._forecast)  # by then the backend is at work
            else:
                self._forecast()
        self._pauser.consider(exchange.head, self._dialect, body)
        services.tracker.add(self._owner, job)
        services.dispatcher.submit(job, self._on_decision)
        if job.phase is Phase.WAITING:
            services.fleet.contended(job.lane)
        # A browser needs the backend's own CORS headers, which a ping would leave no room for.
        interval_s = services.settings.queue.ping_interval_s
        if interval_s and self._dialect.answers_in_sse(body) and b"origin" not in exchange.head.fields:
            self._reply.ping_every(interval_s)

    def _forecast(self) -> None:
        job, work, self._unforecast = self._job, self._unforecast, None
        if work is None:
            return
        self._estimate = estimate = self._services.forecaster.estimate(work.prompt, job.tenant)
        if estimate:
            job.length, job.predicted_tokens = estimate.length, round(estimate.length.median)
            if job.phase is Phase.RUNNING:
                self._services.dispatcher.scheduler.resize(job)

    def _on_decision(self, decision: Decision) -> None:
        if isinstance(decision, Stop):
            self._pauser.stop(decision)
        elif not self._decision.done():  # else the client has just left, and `_settle` is about to run
            self._decision.set_result(decision)

    async def _turn(self) -> Backend:
        if not self._job.pauses:
            self._backend = self._queue_s = None
        decision = await self._decision
        self._queue_s = self._waited_s()
        if isinstance(decision, Refuse):
            raise Refused(decision)
        self._backend = self._services.fleet.dispatched_to(self._job.claims[0])
        self._pauser.running_on(self._backend)
        return self._backend

    async def _attempt(self, backend: Backend) -> Outcome:
        head = self._exchange.head
        resumed = await self._pauser.resumed_body() if self._job.pauses else None
        body = resumed or self._body.raw
        headers = upstream_headers(head, len(body), backend, keyed=self._keyed)
        if resumed:
            headers = [header for header in headers if header[0].lower() != b"content-encoding"]
        try:
            await backend.client.request(head.method, head.target, headers, body, self._reply)
        finally:
            self._pauser.abandon_stop()
        backend.answered()
        return self._reply.finish()

    def _own_headers(self) -> Headers:
        self._forecast()  # a quick backend can answer before the one that was put off has run
        job = self._job
        headers = [
            (b"X-Request-Id", job.id.encode()),
            (b"X-Headway-Queue-Ms", b"%d" % milliseconds(self._waited_s())),
        ]
        if self._backend:
            headers.append((b"X-Headway-Backend", self._backend.name.encode()))
        if job.predicted_tokens is not None:
            headers.append((b"X-Headway-Predicted-Tokens", b"%d" % job.predicted_tokens))
        return headers

    def _waited_s(self) -> float:
        return self._loop.time() - self._job.arrival_s if self._queue_s is None else self._queue_s

    def _settle(self, outcome: Outcome, error: HttpError | None) -> None:
        services, job, tally = self._services, self._job, Tally()
        try:
            self._reply.stop_pinging()
            self._pauser.abandon_stop()
            if error:
                self._reply.fail(error)
            tally = self._reply.tally(job, self._loop.time(), whole=outcome is Outcome.COMPLETED)
        finally:
            self._body.release()
            services.tracker.remove(self._owner, job)
            services.dispatcher.finish(job, tally.served)
        first_frame_s = self._reply.first_frame_s
        record = Record(
            id=job.id,
            tenant=job.tenant,
            service_class=job.service_class,
            model=job.model,
            dialect=self._dialect.name,
            outcome=outcome,
            status=self._exchange.status,
            error=error.message if error else None,
            backend=self._backend.name if self._backend else None,
            queue_s=self._waited_s(),
            first_token_s=None if first_frame_s is None else first_frame_s - job.arrival_s,
            total_s=self._loop.time() - job.arrival_s,
            prompt_tokens=int(tally.served.prompt_tokens),
            output_tokens=int(tally.served.output_tokens),
            estimated=tally.estimated,
            capped=tally.capped,
            answers=job.answers,
            predicted_tokens=job.predicted_tokens,
            estimate=self._estimate,
            backend_s=job.served_s,
            pauses=job.pauses,
            paused_s=job.paused_s,
            restarted=job.restarted,
            barrier=self._pauser.barrier(),
        )
        for consume in services.on_record:
            consume(record)
