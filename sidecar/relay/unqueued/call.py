"""One unqueued request, and the ways to put it to backends."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from sidecar.backends.backend import Backend
from sidecar.dialects import Json
from sidecar.dialects.reading import json_object, section
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError, ResponseHead
from sidecar.http.upstream import Unreachable, UpstreamConnection, UpstreamError
from sidecar.relay.bodies import Body
from sidecar.relay.holders import identify_holders
from sidecar.relay.passthrough import pass_through, upstream_headers
from sidecar.relay.services import Services

_MAX_ANSWER_BYTES = 2**24
_MAX_REASON_CHARS = 300
_OF_THE_BODY = frozenset({b"content-length", b"etag", b"last-modified"})
# We must be able to read the answer, and all of it.
_NOT_ASKED = frozenset({b"accept-encoding", b"if-none-match", b"if-modified-since", b"range"})


@dataclass(slots=True)
class Answer:
    """A backend's response, held instead of relayed."""

    backend: Backend
    last_line_only: bool = False  # of a stream of progress reports
    head: ResponseHead | None = None
    body: bytearray = field(default_factory=bytearray)
    error: UpstreamError | None = None

    @property
    def status(self) -> int:
        return self.error.status if self.error else self.head.status if self.head else 0

    def failure(self) -> str | None:
        """Ollama reports a late error in its stream's last line, under status 200."""
        if self.error:
            return f"{self.backend.name} {self.error}"
        report = json_object(bytes(self.body)) or json_object(bytes(_last_line(self.body))) or {}
        if self.status < HTTPStatus.MULTIPLE_CHOICES and not report.get("error"):
            return None
        reasons = (section(report, "error").get("message"), *map(report.get, ("error", "error_message")))
        reason = next((f" ({each[:_MAX_REASON_CHARS]})" for each in reasons if isinstance(each, str)), "")
        return f"{self.backend.name} answered {self.status}{reason}"

    def on_head(self, head: ResponseHead) -> None:
        self.head = head

    def on_body(self, data: bytes) -> None:
        self.body += data
        if self.last_line_only:
            del self.body[: self.body.rstrip().rfind(b"\n") + 1]
        if len(self.body) > _MAX_ANSWER_BYTES:
            raise UpstreamError(f"sent an answer larger than {_MAX_ANSWER_BYTES} bytes")

    def on_connection(self, connection: UpstreamConnection | None) -> None:
        pass

    def on_lull(self) -> None:
        pass


class Call:
    def __init__(self, services: Services, exchange: Exchange) -> None:
        self.exchange = exchange
        self.head = exchange.head
        self.fleet = services.fleet
        self.reached: list[Backend] = []
        self._keyed = services.directory.keyed
        self._directory = services.directory
        self._body = Body(services.budget)
        self._raw: bytes | None = None  # until it is read, the body is streamed

    async def read(self) -> Json:
        """Holds the body, within the limits on one that queues."""
        holders = identify_holders(self._directory, self.head, self.exchange.peer)
        parsed = await self._body.read(self.exchange, holders or ())
        self._raw = self._body.raw
        return parsed

    def release(self) -> None:
        self._body.release()

    async def relay(self, backends: Sequence[Backend]) -> None:
        """To the first of them that takes a connection, with every byte as it is."""
        if self._raw is None and self.exchange.body_complete:
            self._raw = await self.exchange.read()
        for backend in backends:
            self.reached = [backend]
            try:
                return await pass_through(self.exchange, backend, self._raw, keyed=self._keyed)
            except UpstreamError as error:
                self._note(backend, error)
                if backend is backends[-1] or not isinstance(error, Unreachable):
                    raise HttpError(error.status, f"{backend.name} {error}") from None
        return None

    async def ask(self, answer: Answer, method: bytes | None = None, target: bytes | None = None) -> Answer:
        """Sends the request, with its body if that has been read, and fills in `answer`."""
        backend, body = answer.backend, self._raw or b""
        headers = upstream_headers(self.head, len(body), backend, keyed=self._keyed)
        headers = [header for header in headers if header[0].lower() not in _NOT_ASKED]
        self.reached.append(backend)
        try:
            await backend.client.request(
                method or self.head.method, target or self.head.target, headers, body, answer
            )
        except UpstreamError as error:
            self._note(backend, error)
            answer.error = error.with_traceback(None)  # this frame holds the answer
        return answer

    def respond(self, answer: Answer, body: bytes | None = None) -> None:
        """With that backend's status and headers, which hold its word on CORS."""
        if answer.error or answer.head is None:
            raise HttpError(answer.status, f"{answer.backend.name} {answer.error}")
        body = bytes(answer.body) if body is None else body
        headers: Headers = [*answer.head.end_to_end(_OF_THE_BODY), (b"Content-Length", b"%d" % len(body))]
        self.exchange.start(answer.head.status, answer.head.reason, headers, sized=True)
        self.exchange.write(body)
        self.exchange.end()

    def conclude(self, answers: Sequence[Answer], afterword: str = "") -> None:
        """Where all agree, the first speaks for them. Otherwise the error names who did what."""
        if summary := disagreement(answers):
            raise HttpError(502, summary + afterword)
        self.respond(next((each for each in answers if not each.error), answers[0]))

    def _note(self, backend: Backend, error: UpstreamError) -> None:
        if isinstance(error, Unreachable):  # a quiet download says nothing of the models' health
            self.fleet.report_failure(backend, error)


def disagreement(answers: Sequence[Answer]) -> str | None:
    failures = [failure for each in answers if (failure := each.failure())]
    if not 0 < len(failures) < len(answers):
        return None
    done = ", ".join(each.backend.name for each in answers if not each.failure())
    return f"done on {done}, but {'; '.join(failures)}"


def cancel(tasks: Sequence[asyncio.Task[Answer]]) -> None:
    for task in tasks:
        task.cancel()


def _last_line(data: bytearray) -> bytearray:
    return data.rstrip().rpartition(b"\n")[2]
