"""A request that queues: read it, describe it to the scheduler, run its attempts, and settle exactly once."""

import asyncio
import logging

from policies.admission.quotas import holders_with_class
from policies.estimates.length import default_length
from policies.job import Job, Outcome, Phase, ServiceClass
from sidecar.engines.ollama import CLOUD_QUEUE
from sidecar.forecasting.forecaster import Estimate
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError
from sidecar.http.upstream import UpstreamError
from sidecar.protocols import Json, Route, Work
from sidecar.protocols.blocks import BLOCK_TOKENS, prompt_blocks
from sidecar.protocols.objects import references
from sidecar.proxy.attempts import Attempts
from sidecar.proxy.authentication import Caller, request_id
from sidecar.proxy.bodies import Body
from sidecar.proxy.classifier import allowed_s
from sidecar.proxy.errors import Refused, outcome_of
from sidecar.proxy.holders import holders_of
from sidecar.proxy.isolation import cache_salt
from sidecar.proxy.passthrough import pass_through
from sidecar.proxy.record import Record, milliseconds
from sidecar.proxy.services import Services
from sidecar.proxy.unqueued.call import Call
from sidecar.proxy.unqueued.objects import home_of
from sidecar.proxy.usage import NO_TALLY, Tally, met_targets, uncounted

log = logging.getLogger("headway")

_MAX_UNLOAD_BYTES = 256


class QueuedRequest:
    def __init__(self, services: Services, exchange: Exchange, route: Route) -> None:
        self._services = services
        self._exchange = exchange
        self._route = route
        self._codec = codec = route.codec
        self._loop = asyncio.get_running_loop()
        self._body = Body(services.budget)
        self._job = Job(
            id=request_id(exchange.head),
            key=services.tracker.new_key(),
            arrival_s=self._loop.time(),
            tenant="",
        )
        self._attempts = Attempts(services, self._job, exchange, codec, self._body, self._own_headers)
        self._reply = self._attempts.reply
        self._owner = ""
        self._known_class: ServiceClass | None = None  # from the headers alone
        self._estimate: Estimate | None = None
        self._task = asyncio.current_task()
        self._ending: tuple[Outcome, HttpError] | None = None  # why we cancelled the task ourselves
        exchange.on_shed = self._shed

    async def run(self) -> None:
        outcome, error = Outcome.CANCELLED, None
        try:
            outcome, error = await self._run_to_an_end()
            if error and self._exchange.status is None:
                await self._services.cors.refresh(self._exchange.head)
        except asyncio.CancelledError:
            outcome = self._reply.outcome_on_leaving()
            if self._services.shutting_down:
                outcome, error = Outcome.SHUT_DOWN, HttpError(503, "the proxy is shutting down", 1)
            raise
        finally:
            self._settle(outcome, error)

    async def _run_to_an_end(self) -> tuple[Outcome, HttpError | None]:
        try:
            return await self._answer(), None
        except asyncio.CancelledError:
            if self._ending and not self._services.shutting_down and self._task and not self._task.uncancel():
                return self._ending
            raise
        except HttpError as refusal:
            return outcome_of(refusal), refusal.bare()
        except UpstreamError as failure:
            assert self._attempts.backend
            failure.__traceback__ = None  # one of its frames holds it
            return Outcome.BACKEND_FAILED, HttpError(
                failure.status, f"{self._attempts.backend.name} {failure}"
            )
        except Exception:
            log.exception("a request failed inside the proxy")
            return Outcome.INTERNAL_ERROR, HttpError(500, "internal error; the log has the cause")
        finally:
            self._task = None  # it is too late to end it another way

    def _cancel(self) -> bool:
        error = HttpError(410, "an operator cancelled this request")  # no SDK retries a 410
        return self._reply.outcome_on_leaving() is Outcome.CANCELLED and self._end(Outcome.CANCELLED, error)

    def _shed(self, error: HttpError) -> bool:
        waits = self._job.may_be_shed and self._attempts.backend is None
        return waits and self._end(Outcome.QUEUE_FULL, error)

    def _end(self, outcome: Outcome, error: HttpError) -> bool:
        """Takes the path of a client that leaves, which frees the backend in every phase."""
        if self._ending or not (self._task and self._task.cancel()):
            return False
        self._ending = outcome, error
        return True

    async def _answer(self) -> Outcome:
        services, exchange = self._services, self._exchange
        caller = services.authenticator.admit(exchange.head, exchange.peer, self._route)
        self._check_head(caller)
        isolation = caller.isolation(exchange.head.path, self._route)
        body = await self._body.read(exchange, holders_with_class(self._job), isolation)
        if self._codec.passes_at_once(body):
            return await self._unload(self._codec.read(body).prompt.model)
        if references(exchange.head.method, exchange.head.path, body):
            home = await home_of(Call(services, exchange, caller), body)
            self._job.only_on = frozenset({home.name}) if home else None
        if caller.unnamed_delegate:
            caller, self._known_class = services.authenticator.named_by_body(caller, body), None
        await self._submit(caller, body, isolation.owner if isolation else "")
        del body  # a second copy of the prompt, which a waiting request does not need
        return await self._attempts.run()

    def _check_head(self, caller: Caller) -> None:
        """Refuses a request before its body is sent, when the headers settle the matter."""
        exchange, job = self._exchange, self._job
        job.tenant, job.quota, job.body_bytes = caller.tenant, caller.quota, exchange.head.content_length or 0
        job.holders = holders_of(self._services.authenticator, caller, exchange.peer)
        if (budget_s := allowed_s(exchange.head)) is not None:
            job.deadline_s = job.arrival_s + budget_s
        self._known_class = self._services.classifier.classify(exchange, caller, None)
        job.service_class = self._known_class or caller.service_class
        self._services.fleet.require_a_backend()
        if exchange.body_complete or self._known_class is None or caller.unnamed_delegate:
            return
        if self._codec.name == "ollama" and 0 < job.body_bytes <= _MAX_UNLOAD_BYTES:  # it may be an unload
            return
        self._services.budget.check_size(job.body_bytes)
        if refusal := self._services.dispatcher.scheduler.refusal(job, job.arrival_s):
            raise Refused(refusal)

    async def _unload(self, model: str) -> Outcome:
        backend = self._services.fleet.backend_for(model)
        self._attempts.backend, self._attempts.queue_s = backend, 0.0
        await pass_through(self._exchange, backend, self._body.raw)
        self._services.fleet.check_soon(backend)
        return Outcome.COMPLETED

    async def _submit(self, caller: Caller, body: Json, owner_mark: str) -> None:
        services, exchange, job = self._services, self._exchange, self._job
        work = self._codec.read(body)
        if self._body.summary:
            work.prompt_tokens = self._body.summary.prompt_tokens
        job.arrival_s = self._loop.time()  # a slow upload earns no place in the queue
        job.tenant, job.quota, self._owner = caller.tenant, caller.quota, caller.owner
        if self._known_class is None:
            job.service_class = services.classifier.classify(exchange, caller, work) or caller.service_class
        job.holders = holders_of(services.authenticator, caller, exchange.peer)
        self._body.count_against(holders_with_class(job))
        job.model, job.streams = work.prompt.model, self._codec.streams(body)
        job.session = services.authenticator.session(exchange.head, job.tenant, work)
        job.prompt_tokens, job.answers, job.body_bytes = work.prompt_tokens, work.answers, len(self._body.raw)
        job.length = default_length(work.prompt.token_limit)
        salt = cache_salt(caller.cache_scope, body) if caller.keyed else None
        self._describe_for_placement(work, body, salt)
        self._attempts.prepare(body, salt, owner_mark)
        if not (work.answers and work.prompt.turns and services.dispatcher.scheduler.policy.uses_size):
            self._attempts.submit()
        elif not services.engine_sorts and self._attempts.start_at_once():
            services.batcher.later(work.prompt, job.tenant, self._expect)
        else:
            self._expect(await services.batcher.estimate(work.prompt, job.tenant))
            self._attempts.submit()
        services.tracker.add(self._owner, job, self._cancel)
        if job.phase is Phase.WAITING:
            services.fleet.contended(job.queue_key)
            exchange.expect_a_wait()
        # A browser needs the backend's own CORS headers, which a ping would leave no room for.
        interval_s = services.settings.queue.ping_interval_s
        if interval_s and self._codec.answers_in_sse(body) and b"origin" not in exchange.head.fields:
            self._reply.ping_every(interval_s)

    def _describe_for_placement(self, work: Work, body: Json, salt: str | None) -> None:
        fleet, job = self._services.fleet, self._job
        job.queue_key, job.adapter = fleet.queue_key(work), fleet.adapter(work)
        needs_ollama = self._codec.name == "ollama" or job.queue_key == CLOUD_QUEUE
        if needs_ollama and job.only_on is None and len(fleet.backends) > 1:
            job.only_on = fleet.ollamas_for(job)
        endpoints = self._services.dispatcher.scheduler.pool.endpoints.values()
        if len(endpoints) > 1 or any(endpoint.batch for endpoint in endpoints):
            path = self._exchange.head.path
            salted = salt and any(each.engine.takes_cache_salt(path) for each in fleet.backends.values())
            job.blocks = prompt_blocks(body, job.adapter or job.model, salt if salted else None)
            job.block_tokens = min(BLOCK_TOKENS, job.prompt_tokens / max(len(job.blocks), 1))

    def _expect(self, estimate: Estimate | None) -> None:
        job, self._estimate = self._job, estimate
        if estimate:
            job.length, job.predicted_tokens = estimate.length, round(estimate.length.median)
            if job.phase is Phase.RUNNING:
                self._services.dispatcher.scheduler.resize(job)

    def _own_headers(self) -> Headers:
        self._services.batcher.finish()  # a quick backend can answer before its request has been forecast
        job = self._job
        headers = [
            (b"X-Request-Id", job.id.encode()),
            (b"X-Headway-Queue-Ms", b"%d" % milliseconds(self._waited_s())),
        ]
        if backend := self._attempts.backend:
            headers.append((b"X-Headway-Backend", backend.name.encode()))
        if job.predicted_tokens is not None:
            headers.append((b"X-Headway-Predicted-Tokens", b"%d" % job.predicted_tokens))
        return headers

    def _waited_s(self) -> float:
        queue_s = self._attempts.queue_s
        return self._loop.time() - self._job.arrival_s if queue_s is None else queue_s

    def _settle(self, outcome: Outcome, error: HttpError | None) -> None:
        services, job, tally = self._services, self._job, NO_TALLY
        try:
            self._reply.stop_pinging()
            self._attempts.pauser.abandon_stop()
            if error:
                self._reply.fail(error, services.cors.headers(self._exchange.head))
            tally = self._reply.tally(job, self._loop.time(), whole=outcome is Outcome.COMPLETED)
            if outcome is Outcome.CANCELLED and self._reply.meter is None and self._attempts.backend:
                tally = uncounted(job, self._codec, job.prompt_tokens)
            if self._attempts.moves.failovers:  # its tokens say nothing of the last backend's speed
                tally.served.whole = False
        finally:
            self._body.release()
            services.tracker.remove(self._owner, job)
            services.dispatcher.finish(job, tally.served)
        services.records.add(record := self._record(outcome, error, tally))
        if record.backend and outcome is Outcome.COMPLETED:
            services.fleet.answered(record.backend, job.model)
        self._attempts.close()
        self._task = self._exchange.on_shed = self._ending = None

    def _record(self, outcome: Outcome, error: HttpError | None, tally: Tally) -> Record:
        job, attempts, now_s = self._job, self._attempts, self._loop.time()
        total_s = now_s - job.arrival_s
        first_token_s = (
            None if self._reply.first_token_s is None else self._reply.first_token_s - job.arrival_s
        )
        rules = self._services.dispatcher.scheduler.policy.config.classes[job.service_class]
        tokens_each = tally.served.output_tokens / max(job.answers, 1)
        return Record(
            job=job,
            ended_s=now_s,
            id=job.id,
            tenant=job.tenant,
            service_class=job.service_class,
            model=job.model,
            dialect=self._codec.name,
            outcome=outcome,
            status=self._exchange.status,
            error=error.message if error else None,
            backend=attempts.backend.name if attempts.backend else None,
            placed_for=job.placed_for,
            split=attempts.prefill.reason,
            prefill_backend=attempts.prefill.backend.name if attempts.prefill.backend else None,
            prefill_s=attempts.prefill.took_s,
            late=job.late,
            queue_s=self._waited_s(),
            first_token_s=first_token_s,
            total_s=total_s,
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
            unpausable=attempts.pauser.unpausable(),
            met_targets=outcome is Outcome.COMPLETED
            and met_targets(rules, first_token_s, total_s, tokens_each),
            retries=tuple(attempts.moves.retries),
            failovers=attempts.moves.failovers,
        )
