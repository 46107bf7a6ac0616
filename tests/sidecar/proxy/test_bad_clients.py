"""Each gets a bounded answer, and the request after it is served."""

import asyncio
import json
import math
import socket

import pytest

from sidecar.proxy.bodies import BodyTimings
from tests.support.proxy import CHAT, assert_serves_another, chat, eventually, status_and_body, wire

UPLOAD = "/api/blobs/sha256:1"
queued_or_not = pytest.mark.parametrize("path", [CHAT, UPLOAD])
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"


def post(path=CHAT):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n".encode()


async def answer_to_drip(proxy, opening):
    reader, writer = await proxy.connect(opening)
    answer = asyncio.create_task(reader.read())
    async with asyncio.timeout(10):
        while not answer.done():
            writer.write(b"a")
            await asyncio.sleep(0.01)
    return answer.result()


@queued_or_not
@pytest.mark.parametrize(
    "opening",
    [b"A: ", b"Content-Length: 99999\r\n\r\n", CHUNKED + b"1;", CHUNKED + b"0\r\nT: "],
    ids=["head", "body", "chunk extension", "trailer"],
)
async def test_a_drip_gets_408(start, backend, path, opening):
    proxy = await start(timeouts={"client_read_s": 0.15})
    assert status_and_body(await answer_to_drip(proxy, post(path) + opening))[0] == 408
    await assert_serves_another(proxy, backend)


@queued_or_not
async def test_a_steady_upload_may_outlast_the_read_timeout(start, backend, path):
    proxy = await start(timeouts={"client_read_s": 0.5})
    _, writer = await proxy.connect(post(path) + b"Content-Length: %d\r\n\r\n" % (14 * 2**16))
    for _ in range(14):
        await asyncio.sleep(0.05)
        writer.write(b"a" * 2**16)
    assert (await backend.next_call()).body == b"a" * 14 * 2**16


async def fill_the_queue_slowly(proxy):
    reader, _ = await proxy.connect(post() + b"Content-Length: 1000\r\n\r\n" + b"a" * 990)
    await eventually(lambda: proxy.headway.budget.held_bytes == 990)
    return reader


async def test_an_upload_that_has_just_begun_keeps_its_room_in_a_full_queue(start):
    await fill_the_queue_slowly(proxy := await start(queue={"max_bytes": 1000}))
    assert (await proxy.post()).status_code == 429


async def test_a_slow_upload_gives_up_its_room_in_a_full_queue(start, backend):
    proxy = await start(queue={"max_bytes": 1000}, body_timings=BodyTimings(slow_upload_s=0))
    reader = await fill_the_queue_slowly(proxy)
    await assert_serves_another(proxy, backend)
    status, body = status_and_body(await reader.read())
    assert (status, "came slowly" in body["error"]["message"]) == (408, True)


@queued_or_not
async def test_reading_a_byte_now_and_then_does_not_keep_the_backend(start, backend, path):
    proxy = await start(timeouts={"client_write_s": 0.2})
    with socket.create_connection(("127.0.0.1", proxy.http.base_url.port)) as client:
        client.sendall(wire(path=path))
        client.setblocking(False)
        call = await backend.next_call()
        call.start()
        for _ in range(300):
            call.send(b"data: " + b"x" * 100_000 + b"\n\n")
        async with asyncio.timeout(10):
            while not call.hung_up.is_set():
                await asyncio.get_running_loop().sock_recv(client, 1)
                await asyncio.sleep(0.01)
    await assert_serves_another(proxy, backend)


@queued_or_not
async def test_a_half_close_frees_the_backend(proxy, backend, path):
    reader, writer = await proxy.connect(wire(path=path))
    call = await backend.next_call()
    writer.write_eof()
    await eventually(call.hung_up.is_set)
    assert await reader.read() == b""
    await assert_serves_another(proxy, backend)


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
async def test_thousands_of_pipelined_requests_are_cut_short_with_429(proxy, backend, path):
    reader, _ = await proxy.connect((post(path) + b"\r\n") * 3000)
    first = await backend.next_call()

    async def answer(call):
        call.reply()

    backend.handler = answer
    first.reply()
    answers = asyncio.create_task(reader.read())
    assert (await proxy.post()).status_code == 200
    *served, refusal = (await answers).split(b"HTTP/1.1 ")[1:]
    assert [each[:3] for each in served] == [b"200"] * 512
    assert refusal.startswith(b"429") and b"pipelined" in refusal


@pytest.mark.parametrize(
    ("framing", "status"),
    [
        (b"Content-Length: %d\r\n\r\n" % (2**64 - 1), 413),
        (b"Content-Length: %d\r\n\r\n" % 10**30, 400),
        (CHUNKED + b"-1\r\n", 400),
        (CHUNKED + b"f" * 30 + b"\r\n", 400),
        (CHUNKED + b"f" * 15 + b"\r\n" + b"a" * 2000, 413),
        *((b"X-Headway-Deadline-Ms: %b\r\n\r\n" % each, 400) for each in (b"-1", b"nan", b"9" * 400)),
    ],
    ids=lambda value: str(value)[:50],
)
async def test_an_absurd_number_in_a_header_is_refused(start, backend, framing, status):
    proxy = await start(limits={"max_body_bytes": 1000})
    assert status_and_body(await proxy.raw(post() + b"Connection: close\r\n" + framing))[0] == status
    await assert_serves_another(proxy, backend)


def absurd_bodies():
    for number in ("-1", "1e308", "-1e308", "1e999", "9" * 30, "9" * 5000, "NaN"):
        options = {"num_ctx": "N", "num_predict": "N"}
        body = chat(max_tokens="N", n="N", keep_alive="N", options=options)
        yield json.dumps(body).replace('"N"', number).encode()
    for depth in (300, 1020, 30_000):
        body = chat("N", tools=["N"], system="N")
        yield json.dumps(body).replace('"N"', "[" * depth + "]" * depth).encode()


@pytest.mark.parametrize("policy", ["fair", "deadline"])
@pytest.mark.parametrize(("kind", "path"), [("vllm", CHAT), ("ollama", "/api/chat")])
async def test_absurd_numbers_and_nesting_wait_their_turn_and_pass_as_they_are(
    start, serve, kind, path, policy
):
    backend = await serve(kind)
    proxy = await start(backend, policy=policy)
    proxy.post(path=path)
    running, contents = await backend.next_call(), list(absurd_bodies())
    headers = {"X-Headway-Deadline-Ms": "1e308"}
    waiting = [proxy.post(path=path, content=each, headers=headers) for each in contents]
    await eventually(lambda: len(proxy.headway.tracker.in_flight) > len(contents))
    assert (await proxy.admin("/api/v1/queue")).status_code == 200
    assert all(math.isfinite(wait_s) for _, _, wait_s in proxy.scheduler.waiting(0.0))
    received = []
    for _ in contents:
        running.reply()
        received.append((running := await backend.next_call()).body)
    running.reply()
    assert sorted(received) == sorted(contents)
    assert {(await each).status_code for each in waiting} == {200}
    await assert_serves_another(proxy, backend)
