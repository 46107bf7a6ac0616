"""The first leg of a split request: another backend reads the prompt, and says where its KV cache is."""

import asyncio
import json
import logging
import uuid
from http import HTTPStatus

from policies.job import Job, SplitReason
from sidecar.fleet.backend import Backend
from sidecar.http.messages import RequestHead, ResponseHead
from sidecar.http.upstream import UpstreamConnection, UpstreamError, UpstreamTimeout
from sidecar.protocols import Json
from sidecar.protocols.splitting import TRANSFER_FIELD
from sidecar.proxy.outgoing import Handoff, Outgoing
from sidecar.proxy.priority import engine_priority
from sidecar.proxy.services import Services

log = logging.getLogger("headway")

_TOKENS_PER_TIMEOUT = 10_000
_MAX_REPLY_BYTES = 2**20  # on top of what grows with the prompt: block ids, and any echo of the request
_REPLY_BYTES_PER_REQUEST_BYTE = 8
_BODY_TIMEOUT_S = 5.0  # the blocks' lease is running by the time that the reply begins
# From a backend with the wrong key or model, or one that the request upsets. The decoder's answer tells.
_AMBIGUOUS_STATUSES = frozenset({401, 403, 404, 500})


class Prefill:
    """Where one request's prompt was read, and why."""

    def __init__(self, services: Services, job: Job, head: RequestHead, suspects: list[Backend]) -> None:
        """A backend put in `suspects` is blamed if the request then succeeds without it."""
        self._services, self._job, self._head, self._suspects = services, job, head, suspects
        self.reason: SplitReason | None = None
        self.backend: Backend | None = None
        self.took_s: float | None = None

    def note_start(self) -> None:
        self.reason = self.reason or self._job.split_for

    async def run(self, outgoing: Outgoing) -> Handoff | None:
        """Gives the prefill backend's slot back. None if the decoder must read the prompt itself."""
        services, job, loop = self._services, self._job, asyncio.get_running_loop()
        self.backend = backend = services.fleet.dispatched_to(job.assignments[1])
        request_id, began_s, handoff = uuid.uuid4().hex.encode(), loop.time(), None
        try:
            if params := self._params_in(backend, await self._ask(backend, outgoing, request_id)):
                handoff = Handoff(request_id, params)
        except UpstreamError as error:
            self._give_up(str(error))
            services.fleet.report_failure(backend, error)
        finally:
            self.took_s = loop.time() - began_s
        services.dispatcher.prefilled(job, ok=handoff is not None)
        return handoff

    def transferred(self) -> None:
        """Only now has the prefill backend done its job: its HTTP side can be well while NIXL is not."""
        assert self.backend
        self._services.fleet.answered(self.backend.name, self._job.model)

    def not_transferred(self, decoder: Backend, error: UpstreamError) -> None:
        assert self.backend
        self._give_up(f"read a prompt, but {decoder.name} then {error}")
        self._services.dispatcher.prefilled(self._job, ok=False)
        self._suspects.append(self.backend)

    def excuse(self) -> None:
        """The decoder fails without a transfer too, so a failed one says nothing of the prefill backend."""
        if self.backend and self.backend in self._suspects:
            self._suspects.remove(self.backend)

    async def _ask(self, backend: Backend, outgoing: Outgoing, request_id: bytes) -> "_Collector":
        services, job = self._services, self._job
        priority = engine_priority(job, backend, services.dispatcher.scheduler)
        headers, content = outgoing.to_prefill(backend, priority, request_id)
        allowed_s = services.settings.timeouts.prefill_s * (1 + job.prompt_tokens / _TOKENS_PER_TIMEOUT)
        loop = asyncio.get_running_loop()
        began_s = loop.time()
        try:
            async with asyncio.timeout(allowed_s) as timeout:
                reply = _Collector(_MAX_REPLY_BYTES + _REPLY_BYTES_PER_REQUEST_BYTE * len(content), timeout)
                await backend.client.request(self._head.method, self._head.target, headers, content, reply)
        except TimeoutError:
            late = (
                "stalled in its reply" if reply.status else f"did not read a prompt within {allowed_s:.3g} s"
            )
            raise UpstreamTimeout(late) from None
        except asyncio.CancelledError:
            backend.outlier_detector.abandoned(began_s, loop.time(), allowed_s)
            raise
        backend.answered()
        backend.outlier_detector.progressed()
        return reply

    def _params_in(self, backend: Backend, reply: "_Collector") -> Json | None:
        if reply.status != HTTPStatus.OK:
            self._give_up(f"answered {reply.status}")
            if reply.status in _AMBIGUOUS_STATUSES or reply.status < HTTPStatus.BAD_REQUEST:
                self._suspects.append(backend)
            else:
                self._services.fleet.report_status(backend, reply.status)
            return None
        try:
            params = json.loads(reply.body).get(TRANSFER_FIELD)  # orjson would round a large integer
        except (ValueError, AttributeError, RecursionError):
            raise UpstreamError("answered with something other than a JSON object") from None
        # Without blocks to read, vLLM's decoder fails an assertion in its scheduler.
        if isinstance(params, dict) and params.get("do_remote_prefill") and params.get("remote_block_ids"):
            return params
        self._give_up(f"returned no usable {TRANSFER_FIELD}; start it with NixlConnector")
        self._suspects.append(backend)
        return None

    def _give_up(self, problem: str) -> None:
        assert self.backend
        self.reason = SplitReason.PREFILL_FAILED
        fields = self.backend.log_fields() | {"id": self._job.id}
        log.warning(f"not splitting a request: {self.backend.name} {problem}", extra={"fields": fields})


class _Collector:
    def __init__(self, max_bytes: int, timeout: asyncio.Timeout) -> None:
        self.status = 0
        self.body = bytearray()
        self._max_bytes, self._timeout = max_bytes, timeout

    def on_connection(self, connection: UpstreamConnection | None) -> None:
        pass

    def on_head(self, head: ResponseHead) -> None:
        self.status = head.status
        soon_s = asyncio.get_running_loop().time() + _BODY_TIMEOUT_S
        if not self._timeout.expired():
            self._timeout.reschedule(min(self._timeout.when() or soon_s, soon_s))

    def on_body(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > self._max_bytes:
            raise UpstreamError(f"answered with more than {self._max_bytes} bytes")

    def on_lull(self) -> None:
        pass
