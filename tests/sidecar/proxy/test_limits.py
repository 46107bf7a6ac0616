import asyncio
import gzip

import pytest
import zstandard

from policies.job import Outcome
from tests.support.proxy import CHAT, chat, eventually, status_and_body, wire

POST = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode()


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01 not http at all\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/2.0\r\nHost: localhost\r\n\r\n",
        b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n",
        POST + b"Host: other\r\n\r\n",
        POST + b"Bad Name: 1\r\n\r\n",
        POST + b"A: 1\r\n folded\r\n\r\n",
        POST + b"A: 1\nB: 2\r\n\r\n",
        POST + b"Content-Length: -1\r\n\r\n",
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n12",
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
)
async def test_malformed_http_gets_400_and_reaches_no_backend(proxy, backend, request_bytes):
    status, body = status_and_body(await proxy.raw(request_bytes))
    assert status == 400
    assert "HTTP" in body["error"]["message"]
    assert backend.calls.empty()


@pytest.mark.parametrize(
    "unfinished",
    [
        b"A: " + b"a" * 70_000,
        b"A: b\r\n" * 12_000,
        b"Transfer-Encoding: chunked\r\n\r\n0\r\nT: " + b"a" * 400_000,
    ],
    ids=["one", "many", "trailer"],
)
async def test_large_headers_get_431_before_they_end(proxy, unfinished):
    assert status_and_body(await proxy.raw(POST + unfinished))[0] == 431


@pytest.mark.parametrize(
    "unfinished",
    [
        b"Content-Length: 1001\r\n\r\n",
        b"Content-Length: 1001\r\nExpect: 100-continue\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nffff\r\n" + b"a" * 1001,
    ],
    ids=["declared", "expecting", "chunked"],
)
async def test_large_body_gets_413_before_it_ends(start, unfinished):
    proxy = await start(limits={"max_body_bytes": 1000})
    status, body = status_and_body(await proxy.raw(POST.replace(CHAT.encode(), b"/v1/messages") + unfinished))
    assert (status, body["error"]["type"]) == (413, "request_too_large")
    assert proxy.headway.budget.held_bytes == 0


async def test_a_client_that_sends_it_all_first_still_reads_the_413(start):
    proxy = await start(limits={"max_body_bytes": 1000})
    assert (await proxy.post(content=b"a" * 20_000_000)).status_code == 413


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
async def test_the_body_limit_applies_after_decompression(start, coding, compress):
    proxy = await start(limits={"max_body_bytes": 100_000})
    response = await proxy.post(content=compress(b" " * 10_000_000), headers={"Content-Encoding": coding})
    assert response.status_code == 413


@pytest.mark.parametrize("queue", [{"max_requests": 1}, {"max_bytes": 1000}])
async def test_a_full_queue_gets_429_without_the_body_being_read(start, backend, queue):
    proxy = await start(queue=queue)
    proxy.post()
    await backend.next_call()
    await proxy.enqueue()
    received = await proxy.raw(POST + b"Content-Length: 990\r\n\r\n")
    status, body = status_and_body(received)
    assert (status, body["error"]["type"]) == (429, "rate_limit_error")
    assert b"\r\nRetry-After: " in received
    assert (await proxy.record()).outcome is Outcome.QUEUE_FULL


async def test_the_longest_wait_ends_in_503_but_not_for_batch(start, backend):
    proxy = await start(classes={"standard": {"max_wait_s": 0.1}})
    proxy.post()
    await backend.next_call()
    batch = await proxy.enqueue(headers={"X-Headway-Class": "batch"})
    response = await proxy.post(path="/api/chat")
    assert (response.status_code, response.json()) == (
        503,
        {"error": "headway: no slot came free within 0.1 s"},
    )
    assert not batch.done()


@pytest.mark.parametrize("unfinished", [POST, POST + b"Content-Length: 9\r\n\r\n{"])
async def test_a_stalled_sender_gets_408(start, unfinished):
    proxy = await start(timeouts={"client_read_s": 0.1})
    assert status_and_body(await proxy.raw(unfinished))[0] == 408


async def test_an_idle_connection_is_closed(start):
    proxy = await start(timeouts={"keep_alive_s": 0.1})
    assert await proxy.raw(b"") == b""


async def test_a_waiting_request_outlives_the_client_timeouts(start, backend):
    proxy = await start(timeouts={"client_read_s": 0.2, "keep_alive_s": 0.2})
    pending = proxy.post()
    call = await backend.next_call()
    await asyncio.sleep(0.5)
    call.reply()
    assert (await pending).status_code == 200


async def test_a_reader_that_never_reads_loses_its_slot(start, backend):
    proxy = await start(timeouts={"client_write_s": 0.2})
    await proxy.connect(wire())
    call = await backend.next_call()
    call.start()
    for _ in range(300):
        call.send(b"data: " + b"x" * 100_000 + b"\n\n")
    await eventually(lambda: proxy.records)
    assert proxy.records[0].outcome is Outcome.CANCELLED


async def test_an_unknown_class_is_named(proxy):
    response = await proxy.post(chat(), headers={"X-Headway-Class": "urgent"})
    assert response.status_code == 400
    assert "interactive, agent, standard, batch" in response.text
