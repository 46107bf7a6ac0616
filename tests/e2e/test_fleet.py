"""Two real llama-servers behind one queue, one of them slowed down."""

import asyncio
import contextlib
import signal
import threading
from collections import Counter

import httpx
import pytest

from testbed.pausing import ESSAY
from testbed.servers import Headway, LlamaServer
from tests.support.engine import events_in
from tests.support.proxy import CHAT, eventually

LIMIT = 24


@contextlib.contextmanager
def slowed(server):
    """Lets it run for a quarter of the time, which stays a quarter however busy the machine is."""
    process, done = server.processes()[0], threading.Event()

    def cycle():
        while not done.wait(0.02):
            process.send_signal(signal.SIGSTOP)
            done.wait(0.06)
            process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture(scope="module")
def servers(real_servers):
    with LlamaServer(slots=2) as one, LlamaServer(slots=2) as other:
        yield one, other


@pytest.fixture
def headway(servers):
    with Headway(*(each.url for each in servers), flags=["--preempt", "off"]) as proxy:
        yield proxy


def client_of(headway):
    return httpx.AsyncClient(base_url=headway.url, timeout=120, trust_env=False)


def ask(tokens, **fields):
    return {"model": "smol", "messages": ESSAY, "max_tokens": tokens, "ignore_eos": True, **fields}


async def test_the_faster_takes_the_larger_share(servers, headway):
    async def keep_asking(http, turns):
        return [
            (await http.post(CHAT, json=ask(4))).raise_for_status().headers["x-headway-backend"]
            for _ in turns
        ]

    # With fewer clients than slots there is always a choice, and the slow one is listed first.
    with slowed(servers[0]):
        async with client_of(headway) as http:
            turns = iter(range(24))
            answers = await asyncio.gather(keep_asking(http, turns), keep_asking(http, turns))
    shares = Counter(name for names in answers for name in names)
    print(shares)
    assert shares["backend-2"] >= 2 * shares["backend-1"]


async def test_killing_one_loses_nothing(servers, headway):
    frames_from = {}

    async def stream(http, number):
        body = ask(LIMIT, stream=True, stream_options={"include_usage": True})
        async with http.stream(
            "POST", CHAT, json=body, headers={"X-Request-Id": f"stream-{number}"}
        ) as reply:
            content = b""
            async for piece in reply.aiter_bytes():
                content += piece
                frames_from[reply.headers["x-headway-backend"]] = content.count(b"\n\n")
        return events_in(content)

    async with client_of(headway) as http:
        streams = [asyncio.create_task(stream(http, number)) for number in range(2)]
        await eventually(lambda: frames_from.get("backend-1", 0) > 4, 60)
        servers[0].processes()[0].suspend()  # so that its stream is still unfinished when it has a full load
        plain = [asyncio.create_task(http.post(CHAT, json=ask(LIMIT))) for _ in range(4)]
        await eventually(lambda: headway.metric("headway_running_requests", backend="backend-1") == [2], 60)
        servers[0].kill()
        streamed, replies = await asyncio.gather(asyncio.gather(*streams), asyncio.gather(*plain))

    assert [reply.json()["usage"]["completion_tokens"] for reply in replies] == [LIMIT] * 4
    for events in streamed:
        reasons = [choice["finish_reason"] for event in events for choice in event["choices"]]
        assert (list(filter(None, reasons)), len({event["id"] for event in events})) == (["length"], 1)
        usage = events[-1]["usage"]
        assert usage["completion_tokens"] == LIMIT
        assert usage["prompt_tokens"] == replies[0].json()["usage"]["prompt_tokens"]
    records = await eventually(lambda: len(found := headway.records()) == 6 and found)
    print([(each["backend"], each["retries"], each["failovers"]) for each in records])
    assert {(each["outcome"], each["backend"]) for each in records} == {("completed", "backend-2")}
    assert sum(each["failovers"] for each in records) == 1
    assert sum(each["retries"] for each in records) >= 1
