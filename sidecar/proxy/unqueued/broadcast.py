"""Makes one change to Ollama's models on several backends, so that a name means the same on each."""

import asyncio
from collections.abc import Sequence

import orjson

from sidecar.fleet.backend import Backend
from sidecar.http.exchange import Exchange
from sidecar.http.messages import ResponseHead
from sidecar.proxy.errors import signed
from sidecar.proxy.unqueued.answer import Answer
from sidecar.proxy.unqueued.call import Call, disagreement


class _Progress(Answer):
    """Shows the client one backend's progress, all but the last line, which must speak for everyone."""

    def __init__(self, backend: Backend, exchange: Exchange) -> None:
        super().__init__(backend, last_line_only=True)
        self._exchange = exchange

    def on_head(self, head: ResponseHead) -> None:
        super().on_head(head)
        if head.status == 200 and head.fields.get(b"content-type", b"").startswith(b"application/x-ndjson"):
            self._exchange.start(
                200, head.reason, head.end_to_end(frozenset({b"content-length"})), sized=False
            )

    def on_body(self, data: bytes) -> None:
        held = bytes(self.body) + data
        super().on_body(data)
        if self._exchange.status is not None:
            self._exchange.write(held[: len(held) - len(self.body)])
            self._exchange.flush()


async def broadcast(call: Call, backends: Sequence[Backend]) -> None:
    """The body must have been read."""
    if len(backends) == 1:
        return await call.forward(backends)
    exchange = call.exchange
    answers = [
        _Progress(backends[0], exchange),
        *(Answer(each, last_line_only=True) for each in backends[1:]),
    ]
    await asyncio.gather(*map(call.ask, answers))
    await call.fleet.check_now(list(backends))
    if exchange.status is None:
        return call.conclude(answers)
    problem = disagreement(answers) or (answers[0].failure() if answers[0].error else None)
    exchange.write(orjson.dumps({"error": signed(problem)}) + b"\n" if problem else bytes(answers[0].body))
    return exchange.end()
