"""Each is cut off within a bound, and the next request is served."""

import asyncio
import contextlib
import gzip
import json

import httpx
import pytest

from tests.support.proxy import CHAT, assert_serves_another, eventually

queued_or_not = pytest.mark.parametrize("path", [CHAT, "/tokenize"])
OK = b"HTTP/1.1 200 OK\r\n"
STREAM = OK + b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
FRAME = b"a\r\ndata: {}\n\n\r\n"
BLOCK = b"a" * 2**16


async def send_until_hung_up_on(call, opening, piece, pause_s=0.0):
    call.raw(opening)
    async with asyncio.timeout(10):
        with contextlib.suppress(ConnectionError):
            while not call.hung_up.is_set():
                call.raw(piece)
                await call.writer.drain()
                await asyncio.sleep(pause_s)


@queued_or_not
@pytest.mark.parametrize(
    ("opening", "piece", "pause_s", "status"),
    [
        (b"", b"HTTP/1.1 103 Early Hints\r\n\r\n" * 1000, 0, 502),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n", 0.01, 504),
        (OK + b"A: ", BLOCK, 0, 502),
        (OK + b"A: ", b"a", 0.01, 504),
        (OK + b"Content-Length: -1\r\n\r\n", b"a", 0, 502),
        (OK + b"Content-Length: %d\r\n\r\n" % 10**30, b"a", 0, 502),
    ],
    ids=["1xx", "slow 1xx", "header", "slow header", "negative length", "huge length"],
)
async def test_a_head_that_never_comes(start, backend, path, opening, piece, pause_s, status):
    proxy = await start(timeouts={"response_s": 0.3} if pause_s else {})
    pending = proxy.post(path=path)
    await send_until_hung_up_on(await backend.next_call(), opening, piece, pause_s)
    assert (await pending).status_code == status
    await assert_serves_another(proxy, backend)


@queued_or_not
@pytest.mark.parametrize(
    ("opening", "piece", "cause"),
    [
        (b"0\r\nT: ", BLOCK, "trailers without end"),
        (b"0\r\n", b"T: a\r\n" * 10_000, "trailers without end"),
        (b"1;", BLOCK, "trailers without end"),
        (b"", FRAME, "did not end its answer within 0.3 s"),
    ],
    ids=["one trailer", "many trailers", "chunk extension", "frames"],
)
async def test_a_stream_that_never_ends(start, backend, path, opening, piece, cause):
    proxy = await start(timeouts={"answer_s": 0.3} if piece is FRAME else {})
    pending = proxy.post(path=path)
    await send_until_hung_up_on(await backend.next_call(), STREAM + FRAME + opening, piece, 0.001)
    if path == CHAT:
        assert cause in (await pending).text.splitlines()[-2]
    else:
        with pytest.raises(httpx.RemoteProtocolError):
            await pending
    await assert_serves_another(proxy, backend)


async def test_a_kept_connection_gets_the_whole_time_for_each_answer(start, backend):
    proxy = await start(timeouts={"answer_s": 0.3})
    await assert_serves_another(proxy, backend)
    await asyncio.sleep(0.4)
    pending = proxy.post()
    await send_until_hung_up_on(await backend.next_call(), STREAM + FRAME, FRAME, 0.01)
    assert (await pending).text.startswith("data: {}\n\n") and "did not end" in (await pending).text


async def test_a_frame_that_never_ends(proxy, backend):
    pending = proxy.post()
    await send_until_hung_up_on(await backend.next_call(), STREAM + b"f" * 12 + b"\r\n", BLOCK)
    assert "a frame larger than" in (await pending).text
    await assert_serves_another(proxy, backend)


@queued_or_not
async def test_an_unstreamed_body_that_never_ends_is_not_passed_off_as_whole(start, backend, path):
    proxy = await start(timeouts={"answer_s": 0.3})
    pending = proxy.post(path=path)
    await send_until_hung_up_on(await backend.next_call(), OK + b"\r\n", BLOCK, 0.005)
    with pytest.raises(httpx.RemoteProtocolError):
        await pending
    await assert_serves_another(proxy, backend)


async def test_a_listing_that_never_ends_is_left_out(start, backend, serve):
    proxy = await start(backend, other := await serve())
    pending = asyncio.create_task(proxy.http.get("/v1/models"))
    await send_until_hung_up_on(await backend.next_call(), OK + b"\r\n", BLOCK)
    (await other.next_call()).reply({"data": [{"id": "m"}]})
    assert (await pending).json() == {"data": [{"id": "m"}]}


@pytest.mark.parametrize(
    ("opening", "piece", "pause_s", "problem"),
    [
        (OK + b"\r\n", BLOCK, 0, "answered a probe with more than"),
        (OK + b"\r\n", b"a", 0.01, "did not answer a probe"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n", 0.01, "did not answer a probe"),
    ],
    ids=["flood", "drip", "1xx"],
)
async def test_an_answer_to_a_probe_that_never_ends(proxy, backend, opening, piece, pause_s, problem):
    watched = proxy.fleet.backends["backend-1"]
    watched.http.headers["User-Agent"] = "a test answers this"
    watched.http.timeout = 0.2 if pause_s else 10
    checked = asyncio.create_task(watched.check())
    await send_until_hung_up_on(await backend.next_call(), opening, piece, pause_s)
    await checked
    assert watched.problem.startswith(problem)


async def test_an_answer_to_a_probe_is_never_expanded(proxy, backend):
    pending = asyncio.create_task(proxy.fleet.backends["backend-1"].http.post("/tokenize"))
    (await backend.next_call()).reply(bomb := gzip.compress(BLOCK), headers="Content-Encoding: gzip\r\n")
    assert (await pending).content == bomb


@pytest.mark.parametrize(
    "reply",
    [
        {"usage": {"prompt_tokens": 5, "completion_tokens": 10**14}},
        {"usage": {"prompt_tokens": 10**40, "completion_tokens": 5}},
        {"usage": {"prompt_tokens": -5, "completion_tokens": -5}},
        {"timings": {"prompt_n": 5, "predicted_n": 5, "prompt_ms": 1, "predicted_ms": 10**14}},
    ],
    ids=json.dumps,
)
async def test_absurd_usage_is_neither_charged_nor_learned(start, backend, reply):
    proxy = await start(other_tenants={"tokens_per_minute": 10_000})
    pending = proxy.post()
    (await backend.next_call()).reply(reply)
    assert (await pending).json() == reply
    (record,) = await eventually(lambda: proxy.records)
    assert record.estimated and 0 < record.prompt_tokens + record.output_tokens < 100
    await assert_serves_another(proxy, backend)
