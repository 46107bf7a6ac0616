"""Sends a workload and times its answers. httpx would take more CPU than the proxy that is measured."""

import asyncio
import gc
import multiprocessing
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import httptools
import orjson

from policies.simulation.report import Row
from sidecar.app import run
from sidecar.tools.bench.apis import UNREADABLE, OpenAi, StreamError, Usage

Body = Mapping[str, Any]

_API = OpenAi()
_HEAD = b"POST %b HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


@dataclass(frozen=True, slots=True)
class OpenLoop:
    """Each request is sent at its time, and timed from then, whatever became of the others."""

    arrivals_s: Sequence[float]


@dataclass(frozen=True, slots=True)
class ClosedLoop:
    """A client that has its answer takes the next request, until none is left."""

    clients: int


@dataclass(frozen=True, slots=True)
class Workload:
    bodies: Sequence[Body]
    loop: OpenLoop | ClosedLoop


def send(port: int, workload: Workload, patience_s: float, delay_s: float = 0.0) -> list[Row]:
    """A row for each request, in order. Those with no answer `patience_s` after the start have failed."""
    time.sleep(delay_s)
    return run(_send_all(port, workload, patience_s))


def senders(count: int) -> ProcessPoolExecutor:
    """A process for each `send`. In one event loop, one side's burst would hold up the other's."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), initializer=gc.freeze)


async def _send_all(port: int, workload: Workload, patience_s: float) -> list[Row]:
    start_s = time.perf_counter()
    rows: list[Row] = []

    async def ask(place: int, arrival_s: float) -> None:
        await asyncio.sleep(start_s + arrival_s - time.perf_counter())
        reply = await exchange(port, workload.bodies[place], start_s + patience_s - time.perf_counter())
        rows.append(reply.row(place, arrival_s, due_s=start_s + arrival_s))

    places = iter(range(len(workload.bodies)))

    async def client() -> None:
        for place in places:
            await ask(place, time.perf_counter() - start_s)

    if isinstance(workload.loop, ClosedLoop):
        await asyncio.gather(*(client() for _ in range(workload.loop.clients)))
    else:
        await asyncio.gather(*map(ask, places, workload.loop.arrivals_s))
    return sorted(rows, key=lambda row: row.request)


class _Reply(asyncio.Protocol):
    def __init__(self, streamed: bool) -> None:
        self.is_over = asyncio.Event()
        self._streamed = streamed
        self._parser = httptools.HttpResponseParser(self)
        self._unread = b""
        self._seen = Usage()
        self._first_token_s: float | None = None
        self._ended_s = 0.0
        self._error: str | None = None

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            cause = error.__context__ or error  # it wraps what the callbacks raise
            self.end(f"error in the stream: {cause}" if isinstance(cause, StreamError) else repr(cause))

    def connection_lost(self, exc: Exception | None) -> None:
        self.end("connection lost")

    def on_body(self, data: bytes) -> None:
        self._unread += data
        if self._streamed and self._parser.get_status_code() == 200:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                _API.read_line(line, self._seen)
            if self._seen.chunks and self._first_token_s is None:
                self._first_token_s = time.perf_counter()

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) != 200:
            self.end(f"HTTP {status}")
        elif self._streamed:
            self.end(None if self._seen.finished else "the stream ended before the answer did")
        else:
            try:
                usage = orjson.loads(self._unread)["usage"]
                self._seen = Usage(0, usage["prompt_tokens"], usage["completion_tokens"])
            except UNREADABLE:
                self.end("the answer is not a chat completion")
            self.end(None)

    def end(self, error: str | None) -> None:
        """The first ending counts."""
        if not self.is_over.is_set():
            self._ended_s, self._error = time.perf_counter(), error
            self.is_over.set()

    def row(self, place: int, arrival_s: float, due_s: float) -> Row:
        seen = self._seen
        return Row(
            request=place,
            arrival_s=arrival_s,
            ttft_s=None if self._first_token_s is None else self._first_token_s - due_s,
            latency_s=self._ended_s - due_s,
            prompt_tokens=seen.prompt_tokens,
            output_tokens=seen.chunks if seen.output_tokens is None else seen.output_tokens,
            error=self._error,
        )


async def exchange(port: int, body: Body, timeout_s: float) -> _Reply:
    reply, content = _Reply(body["stream"]), orjson.dumps(body)
    try:
        async with asyncio.timeout(timeout_s):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: reply, "127.0.0.1", port
            )
            try:
                transport.write(_HEAD % (_API.chat_path.encode(), len(content)) + content)
                await reply.is_over.wait()
            finally:
                transport.close()
    except TimeoutError:
        reply.end("the client gave up")
    except OSError as error:
        reply.end(f"cannot connect: {error.strerror}")
    return reply
