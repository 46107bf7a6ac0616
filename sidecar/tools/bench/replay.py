"""Send a workload and time its answers.

The loop is open: a request is due at its arrival time whatever became of the others, and is timed from
then, so a slow server cannot hide by slowing the client. Each request has a connection of its own.
Connections open side by side, but requests are written in workload order.

Only an agent's run is a closed loop: each later step is due a gap after the one before ended, even in error.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

import httpx

from policies.simulation.report import Row
from sidecar.tools.bench.apis import APIS, UNREADABLE, StreamError, Usage
from sidecar.tools.bench.endpoint import (
    Endpoint,
    EndpointError,
    describe_failure,
    describe_refusal,
    find_model,
    one_line,
)
from sidecar.tools.bench.workload import Body, Request, clients


async def replay(
    endpoint: Endpoint, workload: Sequence[Request], on_row: Callable[[Row], object] = lambda row: None
) -> list[Row]:
    """One row for each request, in workload order. `on_row` is given each as it ends.

    A failed request is a row with an error. Raises `EndpointError` if a model is needed and none is found.
    """
    bodies = await with_models(endpoint, workload)
    await endpoint.client().aclose()  # the first client imports modules and loads certificates
    start_s = time.perf_counter()

    async def run(places: Sequence[int], turn: _Turn) -> list[Row]:
        rows: list[Row] = []
        for place in places:
            arrival_s = workload[place].arrival_s
            if rows:
                arrival_s += rows[-1].arrival_s + rows[-1].latency_s
                turn = _Turn(after=None)
                await asyncio.sleep(start_s + arrival_s - time.perf_counter())
            rows.append(await _send(endpoint, bodies[place], place, arrival_s, start_s, turn))
            on_row(rows[-1])
        return rows

    tasks = []
    turn = None
    async with asyncio.TaskGroup() as group:
        for places in clients(workload):
            await asyncio.sleep(start_s + workload[places[0]].arrival_s - time.perf_counter())
            turn = _Turn(after=turn.written if turn else None)
            tasks.append(group.create_task(run(places, turn)))
    return [row for task in tasks for row in task.result()]


async def warm_up(endpoint: Endpoint, workload: Sequence[Request]) -> None:
    """Ask the workload's first model for one token, so that the run does not pay for loading it.

    Raises `EndpointError` if that fails: a wrong URL, key or model is then one message, not a table of them.
    """
    (first,) = await with_models(endpoint, workload[:1])
    greeting = {"model": first["model"], "prompt": "Hello", "max_tokens": 1}
    (row,) = await replay(endpoint, [Request(0.0, greeting)])
    if row.error is not None:
        raise EndpointError(row.error)


async def with_models(endpoint: Endpoint, workload: Sequence[Request]) -> list[Body]:
    """The bodies, each naming the endpoint's model, or else its own, or else one that is found there."""
    if endpoint.model is not None:
        return [{**request.body, "model": endpoint.model} for request in workload]
    found = None if all(request.body.get("model") for request in workload) else await find_model(endpoint)
    return [{**request.body, "model": request.body.get("model") or found} for request in workload]


@dataclass(slots=True)
class _Turn:
    """A request's place in the order of writing."""

    after: asyncio.Event | None
    written: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> None:
        if self.after is not None:
            await self.after.wait()

    async def trace(self, step: str, _: object) -> None:
        """httpx calls this around each step of an exchange."""
        if step == "http11.send_request_headers.started":
            await self.wait()
        elif step == "http11.receive_response_headers.started":
            self.written.set()


async def _send(
    endpoint: Endpoint, body: Body, index: int, arrival_s: float, start_s: float, turn: _Turn
) -> Row:
    api = APIS[endpoint.api]
    due_s = start_s + arrival_s
    seen = Usage()
    ttft_s = error = None
    try:
        async with (
            endpoint.client() as client,
            client.stream(
                "POST",
                endpoint.url_of(api.chat_path),
                json=api.request(body),
                extensions={"trace": turn.trace},
            ) as response,
        ):
            if response.is_success:
                async for line in _lines(response):
                    api.read_line(line, seen)
                    if ttft_s is None and seen.chunks:
                        ttft_s = time.perf_counter() - due_s
                if not seen.finished:
                    error = "the stream ended before the answer did"
            else:
                await response.aread()
                error = describe_refusal(response)
    except (httpx.HTTPError, OSError) as failure:  # httpx lets some TLS errors through
        error = describe_failure(failure)
    except StreamError as failure:
        error = one_line(f"error in the stream: {failure}")
    except UNREADABLE:
        error = f"the answer is not an {endpoint.api} stream"
    latency_s = time.perf_counter() - due_s
    await turn.wait()  # one that was never written must not let the next jump the order
    turn.written.set()
    output_tokens = seen.chunks if seen.output_tokens is None else seen.output_tokens
    return Row(index, arrival_s, ttft_s, latency_s, seen.prompt_tokens, output_tokens, error)


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    # Not `aiter_lines`: it also splits at U+2028 and U+0085, which JSON strings may hold unescaped.
    partial = b""
    async for chunk in response.aiter_bytes():
        *lines, partial = (partial + chunk).split(b"\n")
        for line in lines:
            yield line
    yield partial
