"""One unqueued request, and the ways to put it to backends."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from policies.shares import Holders
from sidecar.fleet.backend import Backend
from sidecar.fleet.fleet import Fleet
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError, ResponseHead
from sidecar.http.upstream import Unreachable, UpstreamError
from sidecar.protocols import Json
from sidecar.proxy.authentication import Caller
from sidecar.proxy.bodies import Body, BodyBudget
from sidecar.proxy.isolation import Isolation
from sidecar.proxy.passthrough import pass_through, upstream_headers
from sidecar.proxy.unqueued.answer import Answer

_OF_THE_BODY = frozenset({b"content-length", b"etag", b"last-modified"})
# We must be able to read the answer, and all of it.
_NOT_ASKED = frozenset({b"accept-encoding", b"if-none-match", b"if-modified-since", b"range"})


class Call:
    def __init__(
        self,
        exchange: Exchange,
        caller: Caller,
        holders: Holders,
        fleet: Fleet,
        budget: BodyBudget,
        *,
        may_run_twice: bool = False,
    ) -> None:
        self.exchange = exchange
        self.caller = caller
        self.head = exchange.head
        self.fleet = fleet
        self.reached: list[Backend] = []
        self.response: ResponseHead | None = None  # the one that was forwarded
        self._holders = holders
        self._may_run_twice = may_run_twice
        self._body = Body(budget)
        self._raw: bytes | None = None  # until it is read, the body is streamed

    async def read(self, isolation: Isolation | None = None) -> Json:
        """Holds the body, within the limits on one that queues."""
        parsed = await self._body.read(self.exchange, self._holders, isolation)
        self._raw = self._body.raw
        return parsed

    @contextlib.contextmanager
    def sheddable(self) -> Iterator[None]:
        """Until its response begins, it ends with an error if a smaller holder needs its room."""
        task, errors = asyncio.current_task(), list[HttpError]()
        assert task

        def shed(error: HttpError) -> bool:
            errors.append(error)
            return len(errors) == 1 and self.exchange.status is None and task.cancel()

        self.exchange.on_shed = shed
        try:
            yield
        except asyncio.CancelledError:
            if errors and self.exchange.status is None and not task.uncancel():
                raise errors[0].bare() from None
            raise
        finally:
            self.exchange.on_shed = None

    def release(self) -> None:
        self._body.release()

    async def forward(self, backends: Sequence[Backend]) -> None:
        """To the first of them that takes a connection, with every byte as it is."""
        if self._raw is None and self.exchange.body_complete:
            self._raw = await self.exchange.read()
        for backend in backends:
            self.reached = [backend]
            try:
                self.response = await pass_through(
                    self.exchange, backend, self._raw, may_run_twice=self._may_run_twice
                )
                return
            except UpstreamError as error:
                self._note(backend, error)
                if backend is backends[-1] or not isinstance(error, Unreachable):
                    raise HttpError(error.status, f"{backend.name} {error}") from None

    async def ask(self, answer: Answer, method: bytes | None = None, target: bytes | None = None) -> Answer:
        """Sends the request and fills in `answer`. A body that was read goes too, unless `method` is set."""
        backend, body = answer.backend, b"" if method else self._raw or b""
        headers = upstream_headers(self.head, len(body), backend)
        headers = [header for header in headers if header[0].lower() not in _NOT_ASKED]
        self.reached.append(backend)
        try:
            await backend.request(
                method or self.head.method,
                target or self.head.target,
                headers,
                body,
                answer,
                may_run_twice=self._may_run_twice,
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
