"""A request that queues: read it, wait, run attempts until one answers, and settle exactly once."""

import asyncio
import logging

from policies.decisions import Decision, Refuse
from policies.job import Job, Outcome, Phase
from policies.length import default_length
from policies.rates import Served
from sidecar.backends.backend import Backend
from sidecar.dialects import Dialect, Usage, Work
from sidecar.forecaster import Estimate
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError
from sidecar.http.upstream import Unreachable, UpstreamError
from sidecar.relay.bodies import Body
from sidecar.relay.identity import identify, request_id
from sidecar.relay.passthrough import pass_through, upstream_headers
from sidecar.relay.record import Record, milliseconds
from sidecar.relay.reply import Reply
from sidecar.relay.services import Services

log = logging.getLogger("headway")

_STATUS = {Outcome.QUEUE_FULL: 429, Outcome.WAITED_TOO_LONG: 503}
_MAX_UNLOAD_BYTES = 256


class Refused(HttpError):
    def __init__(self, refusal: Refuse) -> None:
        super().__init__(_STATUS[refusal.outcome], refusal.reason, refusal.retry_after_s)
        self.outcome = refusal.outcome


class QueuedRequest:
    def __init__(self, services: Services, exchange: Exchange, dialect: Dialect) -> None:
        self._services = services
        self._exchange = exchange
        self._dialect = dialect
        self._loop = asyncio.get_running_loop()
        self._body = Body(services.budget)
        self._reply = Reply(exchange, dialect, self._own_headers)
        self._job = Job(id=request_id(exchange.head), arrival_s=self._loop.time(), progress=self._reply)
        self._decision: asyncio.Future[Decision] = self._loop.create_future()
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
        except Refused as refused:
            outcome, error = refused.outcome, refused
        except HttpError as invalid:
            outcome, error = Outcome.QUEUE_FULL if invalid.status == 429 else Outcome.INVALID, invalid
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
        services, job = self._services, self._job
        job.tenant, job.service_class = identify(self._exchange.head, self._exchange.peer)
        work = await self._read()
        if work is None:
            self._backend = services.fleet.default_backend()
            await pass_through(self._exchange, self._backend, self._body.raw)
            return Outcome.COMPLETED
        self._submit(work)
        del work  # a second copy of the prompt, which a waiting request does not need
        retries = len(services.fleet.backends) - 1
        while True:
            backend = await self._turn()
            try:
                return await self._attempt(backend)
            except UpstreamError as error:
                services.fleet.report_failure(backend, error)
                if not (isinstance(error, Unreachable) and retries and services.fleet.ready):
                    raise
            retries -= 1
            self._decision = self._loop.create_future()
            services.dispatcher.decline(job)

    async def _read(self) -> Work | None:
        """None if the body asks for no work."""
        exchange = self._exchange
        worth_reading = exchange.body_complete or (
            self._dialect.name == "ollama" and 0 < (exchange.head.content_length or 0) <= _MAX_UNLOAD_BYTES
        )
        if not worth_reading and (refusal := self._services.dispatcher.scheduler.refusal(self._job)):
            raise Refused(refusal)
        body = await self._body.read(exchange)
        return None if self._dialect.passes_at_once(body) else self._dialect.read(body)

    def _submit(self, work: Work) -> None:
        services, job = self._services, self._job
        scheduler = services.dispatcher.scheduler
        job.arrival_s = self._loop.time()  # a slow upload earns no place in the queue
        job.model, job.lane = work.prompt.model, services.fleet.lane(work)
        job.prompt_tokens, job.answers = work.prompt_tokens, work.answers
        job.length = default_length(work.prompt.token_limit)
        if work.answers and work.prompt.turns and scheduler.policy.uses_size:
            if scheduler.starts_at_once(job):
                self._loop.call_soon(self._forecast, work)  # by then the backend is at work
            else:
                self._forecast(work)
        services.dispatcher.submit(job, self._on_decision)
        if job.phase is Phase.WAITING:
            services.fleet.contended(job.lane)

    def _forecast(self, work: Work) -> None:
        job = self._job
        self._estimate = estimate = self._services.forecaster.estimate(work.prompt, job.tenant)
        if estimate:
            job.length, job.predicted_tokens = estimate.length, round(estimate.length.median)
            if job.phase is Phase.RUNNING:
                self._services.dispatcher.scheduler.resize(job)

    def _on_decision(self, decision: Decision) -> None:
        if not self._decision.done():  # else the client has just left, and `_settle` is about to run
            self._decision.set_result(decision)

    async def _turn(self) -> Backend:
        self._backend = self._queue_s = None
        decision = await self._decision
        self._queue_s = self._loop.time() - self._job.arrival_s
        if isinstance(decision, Refuse):
            raise Refused(decision)
        self._backend = self._services.fleet.backends[self._job.claims[0]]
        return self._backend

    async def _attempt(self, backend: Backend) -> Outcome:
        head, body = self._exchange.head, self._body.raw
        await backend.client.request(
            head.method, head.target, upstream_headers(head, len(body)), body, self._reply
        )
        backend.answered()
        return self._reply.finish()

    def _own_headers(self) -> Headers:
        headers = [
            (b"X-Request-Id", self._job.id.encode()),
            (b"X-Headway-Queue-Ms", b"%d" % milliseconds(self._queue_s or 0)),
        ]
        if self._backend:
            headers.append((b"X-Headway-Backend", self._backend.name.encode()))
        if self._job.predicted_tokens is not None:
            headers.append((b"X-Headway-Predicted-Tokens", b"%d" % self._job.predicted_tokens))
        return headers

    def _settle(self, outcome: Outcome, error: HttpError | None) -> None:
        served = None
        try:
            if error:
                self._reply.fail(error)
            usage = self._reply.meter.usage() if self._reply.meter else Usage()
            record = self._record(outcome, error, usage)
            served = self._served(record, usage) if outcome is Outcome.COMPLETED else None
        finally:
            self._body.release()
            self._services.dispatcher.finish(self._job, served)
        for consume in self._services.on_record:
            consume(record)

    def _record(self, outcome: Outcome, error: HttpError | None, usage: Usage) -> Record:
        job, meter, now_s = self._job, self._reply.meter, self._loop.time()
        worked = meter is not None and (self._exchange.status or 0) < 400
        prompt_tokens, output_tokens = usage.prompt_tokens, usage.output_tokens if job.answers else 0
        estimated = worked and (prompt_tokens is None or output_tokens is None)
        if meter and worked and output_tokens is None:
            output_tokens = meter.estimated_tokens(complete=outcome is Outcome.COMPLETED)
        first_frame_s = self._reply.first_frame_s
        return Record(
            id=job.id,
            tenant=job.tenant,
            service_class=job.service_class,
            model=job.model,
            dialect=self._dialect.name,
            outcome=outcome,
            status=self._exchange.status,
            error=error.message if error else None,
            backend=self._backend.name if self._backend else None,
            queue_s=now_s - job.arrival_s if self._queue_s is None else self._queue_s,
            first_token_s=None if first_frame_s is None else first_frame_s - job.arrival_s,
            total_s=now_s - job.arrival_s,
            prompt_tokens=(prompt_tokens or job.prompt_tokens) if worked else 0,
            output_tokens=output_tokens or 0,
            estimated=estimated,
            capped=usage.capped or (job.length is not None and (output_tokens or 0) >= job.length.limit),
            answers=job.answers,
            predicted_tokens=job.predicted_tokens,
            estimate=self._estimate,
        )

    def _served(self, record: Record, usage: Usage) -> Served:
        served = Served(record.prompt_tokens, record.output_tokens, usage.prefill_s, usage.decode_s)
        if served.decode_s is None and record.first_token_s is not None:
            served.prefill_s = record.first_token_s - record.queue_s
            served.decode_s = record.total_s - record.first_token_s
        return served
