"""Clients that give up waiting: their pings, their patience, and their retries."""

import asyncio
import json
import math

import pytest

from sidecar.proxy import pings
from sidecar.proxy.response import Response
from tests.support.backend import NDJSON
from tests.support.client_shapes import SHAPES
from tests.support.proxy import chat, eventually, wire


@pytest.fixture
def impatient(monkeypatch):
    """A known client is pinged after milliseconds, not minutes."""
    monkeypatch.setattr(pings, "_SHARE_OF_PATIENCE", 1e-4)


@pytest.fixture
async def running(proxy, backend):
    proxy.post()
    return await backend.next_call()


async def connect(proxy, name):
    shape = SHAPES[name]
    headers = "".join(f"{key}: {value}\r\n" for key, value in shape.headers.items())
    reader, _ = await proxy.connect(wire(shape.body, shape.path, headers).replace(b"HTTP/1.1", b"HTTP/1.0"))
    return reader


async def give_up(proxy, request):
    settled = len(proxy.records)
    request.cancel()
    return await proxy.record(settled)


@pytest.mark.parametrize(
    ("name", "content_type", "part"),
    [
        ("qwen-code", b"text/event-stream", b'"choices":[{"index":0,"delta":{},"finish_reason":null}]'),
        ("claude-code", b"text/event-stream", b'event: ping\ndata: {"type":"ping"}'),
        ("aider", NDJSON.encode(), b'"message":{"role":"assistant","content":""},"done":false}\n'),
    ],
)
async def test_a_known_client_gets_empty_events_unasked(proxy, running, impatient, name, content_type, part):
    received = await (await connect(proxy, name)).readuntil(part)
    assert received.startswith(b"HTTP/1.1 200 OK\r\nContent-Type: " + content_type)


@pytest.mark.parametrize(("stated_s", "interval_s"), [("60", 45), ("6000", 450)])
async def test_pings_come_before_a_timeout_that_the_user_has_lowered(
    proxy, seen, monkeypatch, stated_s, interval_s
):
    begun = []
    monkeypatch.setattr(Response, "begin_pinging", lambda _, chosen: begun.append(chosen.interval_s))
    await SHAPES["aider by OpenAI's API"].send(proxy.post, {"x-stainless-read-timeout": stated_s})
    assert begun == [interval_s]


async def test_codex_and_unknown_programs_wait_in_silence(proxy, running, backend, impatient):
    readers = [await connect(proxy, name) for name in ("codex", "streaming script")]
    await (await connect(proxy, "aider")).readuntil(b'"done":false')  # the last to be pinged
    backend.handler = lambda call: asyncio.sleep(0, call.reply(status=404))
    running.reply()
    assert [await each.readline() for each in readers] == [b"HTTP/1.1 404 X\r\n"] * 2


async def test_the_operators_pings_reach_codex_as_events_since_it_ignores_comments(start, backend):
    proxy = await start(queue={"ping_interval_s": 0.01})
    proxy.post()
    await backend.next_call()
    assert b": waiting" not in await (await connect(proxy, "codex")).readuntil(b"event: keepalive\n")


async def test_a_refusal_after_an_ndjson_ping_is_an_error_line(proxy, running, backend, impatient):
    await (reader := await connect(proxy, "aider")).readuntil(b'"done":false}\n')
    running.reply()
    (await backend.next_call()).reply({"error": "no such model"}, 404)
    assert "no such model" in json.loads((await reader.read()).splitlines()[-1])["error"]


@pytest.mark.parametrize(
    ("name", "headers", "fields", "patience_s"),
    [
        ("qwen-code", {}, {}, math.inf),  # it is pinged
        ("qwen-code", {}, {"stream": False}, 120),
        ("script", {}, {}, math.inf),
        ("script", {"x-stainless-read-timeout": "600.0"}, {}, 600),
        ("script", {"x-stainless-read-timeout": "None", "x-stainless-timeout": "90"}, {}, 90),
        *(("script", {"x-stainless-timeout": each}, {}, math.inf) for each in ("0.1", "nan", "NOT_GIVEN")),
    ],
)
async def test_the_scheduler_is_told_when_a_client_gives_up(proxy, seen, name, headers, fields, patience_s):
    await SHAPES[name].send(proxy.post, headers, **fields)
    job = (await proxy.record()).job
    assert job.gives_up_s - job.arrival_s == pytest.approx(patience_s)


async def test_a_retry_keeps_its_place_however_its_fields_are_ordered(proxy, running, backend):
    body = chat("first")
    request = await proxy.enqueue(body)
    await asyncio.sleep(0.01)  # the loop's clock counts milliseconds
    await proxy.enqueue(chat("second"))
    for retry in (dict(reversed(body.items())), body):
        assert (await give_up(proxy, request)).gave_up
        request = await proxy.enqueue(retry)
    running.reply()
    (call := await backend.next_call()).reply()
    assert call.json == body
    await request
    assert (await proxy.record(3)).job.arrival_s == proxy.records[0].job.arrival_s


@pytest.mark.parametrize(
    "other",
    [
        {"body": chat("another")},
        {"body": chat(model="n")},
        {"headers": {"X-Headway-Tenant": "t"}},
        {"path": "/x"},
    ],
)
async def test_only_the_same_request_from_the_same_caller_inherits_and_only_once(proxy, running, other):
    await give_up(proxy, await proxy.enqueue())
    await asyncio.sleep(0.01)
    requests = [await proxy.enqueue(**other), await proxy.enqueue(), await proxy.enqueue()]
    assert [(await give_up(proxy, each)).inherited_s > 0 for each in requests] == [False, True, False]


async def test_one_that_left_a_slow_backend_has_not_given_up_waiting(proxy, running, backend):
    loop = asyncio.get_running_loop()
    began_s, request = loop.time(), await proxy.enqueue()
    running.reply()
    await backend.next_call()
    await proxy.record()
    await asyncio.sleep(2 * (loop.time() - began_s) + 0.01)
    assert not (await give_up(proxy, request)).gave_up


async def test_nor_has_one_that_an_operator_cancelled(proxy, running):
    request = await proxy.enqueue(headers={"X-Request-Id": "r"})
    await proxy.admin("/api/v1/requests/r/cancel", "POST")
    await request
    assert not (await eventually(lambda: proxy.records))[0].gave_up
