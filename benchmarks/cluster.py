"""What sharing a queue through Redis costs: in idle slots, in short requests' latency, and in Redis's time.

One replica with no Redis, and three with it, get the same requests at the same time. Each side has its own
mock backend, with two slots, that sleeps for a millisecond a token. Forecasts are exact on both sides.
"""

import asyncio
import contextlib
import itertools
import random
import socket
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import click
import httpx
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from policies import events
from policies.config import UNLIMITED
from policies.distributed.allocator import LeasedAllocator
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.job import Job
from policies.ordering import Fair
from predictor import Forecast, Prompt
from sidecar.app import run
from sidecar.cluster.coordinator import Coordinator
from sidecar.cluster.link import Link
from sidecar.config import BackendSettings
from sidecar.config.settings import TimeoutSettings
from sidecar.dispatcher import Dispatcher
from sidecar.fleet.backend import Backend
from sidecar.tools.demo.embedded import serving
from testbed.servers import Headway, Redis

SLOTS, LONG_CLIENTS, LONG_TOKENS, SHORT_TOKENS, SHORTS_PER_S = 2, 6, (200, 600), 50, 10.0
WARM_UP_S, MIN_BUSY, MAX_RATIO = 2.0, 0.95, 1.15
FLEETS = ((3, 8), (5, 32), (10, 128))  # replicas, and backends
WAITING, DECIDING_S = 8, 2.0  # on each replica; for each fleet
CHAT = "/v1/chat/completions"


class Exact:
    def predict(self, prompt: Prompt) -> Forecast:
        text = prompt.turns[-1].text
        tokens = float(text) if text.isdigit() else 100.0
        return Forecast(tokens, tokens, tokens, tokens)


class Mock:
    def __init__(self) -> None:
        self.spans_s: list[tuple[float, float]] = []
        self.running = self.peak = 0
        self.app = FastAPI()
        self.app.add_route(CHAT, self._answer, methods=["POST"])
        self.app.add_route("/v1/models", lambda _: JSONResponse({"data": []}))

    async def _answer(self, request: Request) -> JSONResponse:
        tokens, began_s = int((await request.json())["messages"][0]["content"]), time.monotonic()
        self.running += 1
        self.peak = max(self.peak, self.running)
        await asyncio.sleep(tokens / 1000)
        self.running -= 1
        self.spans_s.append((began_s, time.monotonic()))
        return JSONResponse({"usage": {"prompt_tokens": 5, "completion_tokens": tokens}})

    def busy_share(self, from_s: float, to_s: float) -> float:
        busy_s = sum(max(min(end_s, to_s) - max(began_s, from_s), 0) for began_s, end_s in self.spans_s)
        return busy_s / SLOTS / (to_s - from_s)


async def short_latencies_s(urls: Sequence[str], from_s: float, to_s: float) -> list[float]:
    """Long requests keep the backend full, while short ones arrive at random, each at a random replica."""

    async def ask(url: str, tokens: int) -> float:
        began_s, body = (
            time.monotonic(),
            {"model": "m", "messages": [{"role": "user", "content": str(tokens)}]},
        )
        (await http.post(url + CHAT, json=body)).raise_for_status()
        return time.monotonic() - began_s

    async def long_client(number: int) -> None:
        lengths = random.Random(number)
        while time.monotonic() < to_s:
            await ask(urls[number % len(urls)], lengths.randint(*LONG_TOKENS))

    rng, shorts, at_s = random.Random(0), [], from_s
    async with httpx.AsyncClient(timeout=60, trust_env=False) as http, asyncio.TaskGroup() as tasks:
        for number in range(LONG_CLIENTS):
            tasks.create_task(long_client(number))
        while (at_s := at_s + rng.expovariate(SHORTS_PER_S)) < to_s:
            await asyncio.sleep(at_s - time.monotonic())
            shorts.append(tasks.create_task(ask(urls[int(rng.random() * len(urls))], SHORT_TOKENS)))
    return [each.result() for each in shorts]


async def compare(redis: Redis, seconds: float) -> None:
    config = {"slots": SLOTS, "gpu": "off", "learning": False, "predictor": "benchmarks.cluster:Exact"}
    environment, sides = {"PYTHONPATH": str(Path(__file__).parent.parent)}, []
    async with contextlib.AsyncExitStack() as stack:
        for count, extra in ((1, {}), (3, {"redis": redis.url})):
            mock, listener = Mock(), stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await stack.enter_async_context(serving(mock.app, listener))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            proxies = [Headway(url, config=config | extra, environment=environment) for _ in range(count)]
            for proxy in proxies:
                await asyncio.to_thread(stack.enter_context, proxy)
            sides.append((mock, [proxy.url for proxy in proxies]))
        window_s = (from_s := time.monotonic() + WARM_UP_S), from_s + seconds
        latencies_s = await asyncio.gather(*(short_latencies_s(urls, *window_s) for _, urls in sides))
    medians_s = list(map(statistics.median, latencies_s))
    for (mock, urls), median_s in zip(sides, medians_s, strict=True):
        click.echo(
            f"{len(urls)} replica(s): at most {mock.peak} running, {mock.busy_share(*window_s):.1%} busy "
            f"(target >= {MIN_BUSY:.0%}), {len(latencies_s[0])} short, median {median_s * 1000:.0f} ms"
        )
    click.echo(f"Ratio of the medians: {medians_s[1] / medians_s[0]:.2f} (target <= {MAX_RATIO:g})")


async def decide(redis: Redis, replica_count: int, backend_count: int) -> None:
    """Real schedulers, with jobs on every backend and more waiting. One job ends whenever one has started."""
    loop, rng = asyncio.get_running_loop(), random.Random(0)
    backends = {  # only names: nothing connects to them
        str(number): Backend(
            str(number),
            BackendSettings(url=f"{redis.url.replace('redis', 'http')}/{number}"),
            TimeoutSettings(),
        )
        for number in range(backend_count)
    }
    started: asyncio.Queue[tuple[Dispatcher, Job]] = asyncio.Queue()

    def submit(dispatcher: Dispatcher) -> None:
        job = Job(id="", arrival_s=loop.time(), tenant=str(rng.randrange(20)))
        dispatcher.listen(job, lambda _: started.put_nowait((dispatcher, job)))
        dispatcher.send(events.Submit(job))

    async with contextlib.AsyncExitStack() as stack:
        coordinators = []
        for number in range(replica_count):
            dispatcher = Dispatcher(Fair(UNLIMITED), allocator := LeasedAllocator())
            stack.callback(dispatcher.close)
            allocator.go_alone(replica_count, {})  # the quick way to fill the fleet evenly
            for name in backends:
                dispatcher.send(events.SetCapacity(name, Capacity(replica_count)))
                submit(dispatcher)
            link = Link(redis.url, f"fleet{backend_count}", str(number))
            coordinators.append(
                await stack.enter_async_context(Coordinator(link, dispatcher, allocator, backends))
            )
        running = [started.get_nowait() for _ in range(started.qsize())]
        for dispatcher in {dispatcher for dispatcher, _ in running}:
            for _ in range(WAITING):
                submit(dispatcher)
        await asyncio.sleep(0.3)
        with redis.client() as client:
            client.config_resetstat()
            until_s = loop.time() + DECIDING_S
            for decisions in itertools.count(1):  # noqa: B007
                dispatcher, job = running.pop(rng.randrange(len(running)))
                dispatcher.send(events.Finish(job, Served(0, 0, whole=False)))
                running.append(await started.get())
                submit(running[-1][0])
                await asyncio.sleep(0.002)  # or the winner's next bid would ride on the next release
                if loop.time() > until_s:
                    break
            script = client.info("commandstats")["cmdstat_evalsha"]
        if problems := {each.problem for each in coordinators} - {None}:
            raise click.ClickException(f"Redis {problems.pop()}")
    click.echo(
        f"{replica_count} replicas, {backend_count} backends: "
        f"{script['calls'] / decisions:.1f} calls a decision, "
        f"{script['usec_per_call']:.0f} µs a call, {decisions / script['usec'] * 1e6:,.0f} decisions a second"
    )


@click.command(help=__doc__)
@click.option("--seconds", default=45.0, show_default=True, help="Of load.")
def main(seconds: float) -> None:
    with Redis() as redis:
        run(compare(redis, seconds))
        for fleet in FLEETS:
            run(decide(redis, *fleet))


if __name__ == "__main__":
    main()
