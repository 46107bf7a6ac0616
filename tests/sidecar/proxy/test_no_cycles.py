"""However a request ends, its body is freed at once. The collector runs too rarely to bound that memory."""

import asyncio
import gc
import types

import pytest

from sidecar.http.exchange import Exchange
from sidecar.http.server import ClientConnection
from sidecar.proxy.bodies import Body
from tests.support.proxy import CHAT, chat, eventually, wire

CHUNKED = b"POST %b HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
CLOSE = "Connection: close\r\n"


def is_of_a_request(each):
    if isinstance(each, types.FrameType):
        return each.f_globals["__name__"].startswith(("sidecar.proxy", "sidecar.http"))
    return isinstance(each, Body | Exchange | ClientConnection)


@pytest.fixture
def left_in_cycles():
    async def collect(proxy):
        server = proxy.headway.server
        await eventually(lambda: not (server.tasks or server.connections))
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return [each for each in gc.garbage if is_of_a_request(each)]

    gc.collect()
    gc.disable()
    yield collect
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()


async def status_of(connection):
    reader, writer = connection
    answer = await asyncio.wait_for(reader.read(), 10)
    writer.close()
    return int(answer.split()[1])


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (CHUNKED % CHAT.encode() + b"2000\r\n" + b"a" * 0x2000, 413),
        (CHUNKED % CHAT.encode() + b"1\r\na\r\nnot a size\r\n", 400),
        (CHUNKED % b"/api/blobs/a" + b"1\r\na\r\nnot a size\r\n", 400),
        (CHUNKED % CHAT.encode() + b"1\r\na\r\n", 408),
        (b"not http\r\n\r\n", 400),
    ],
    ids=["too large", "broken body", "broken upload", "stalled body", "broken head"],
)
async def test_one_that_is_refused(start, left_in_cycles, data, status):
    proxy = await start(limits={"max_body_bytes": 4096}, timeouts={"client_read_s": 0.1})
    assert await status_of(await proxy.connect(data)) == status
    assert await left_in_cycles(proxy) == []


async def test_one_that_waits_too_long_and_those_whose_clients_leave(start, backend, left_in_cycles):
    proxy = await start()
    _, running = await proxy.connect(wire() * 3 + CHUNKED % CHAT.encode())
    await backend.next_call()
    late = await proxy.connect(wire(headers=CLOSE + "X-Headway-Deadline-Ms: 50\r\n"))
    assert await status_of(late) == 503
    _, waiting = await proxy.connect(wire())
    await eventually(lambda: proxy.scheduler.waiting_count)
    waiting.close()
    running.close()
    assert await left_in_cycles(proxy) == []


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
@pytest.mark.parametrize("fault", [b"", b"not http\r\n\r\n", b"HTTP/1.1 099 X\r\n\r\n"])
async def test_one_whose_backend_fails(proxy, backend, left_in_cycles, path, fault):
    connection = await proxy.connect(wire(path=path, headers=CLOSE))
    (call := await backend.next_call()).raw(fault)
    call.die()
    assert await status_of(connection) == 502
    assert await left_in_cycles(proxy) == []


@pytest.mark.parametrize("path", [CHAT, "/tokenize", "/api/pull"])
async def test_one_whose_backends_are_gone(start, serve, left_in_cycles, path):
    proxy = await start(*(backends := [await serve(), await serve()]))
    for each in backends:
        await each.stop()
    assert await status_of(await proxy.connect(wire(path=path, headers=CLOSE))) == 502
    assert await left_in_cycles(proxy) == []


async def test_one_that_is_answered_at_the_second_try(start, serve, left_in_cycles):
    statuses = [200, 503]

    async def answer(call):
        call.reply(status=statuses.pop())

    proxy = await start(*(backends := [await serve(), await serve()]))
    for each in backends:
        each.handler = answer
    assert await status_of(await proxy.connect(wire(chat(), headers=CLOSE))) == 200
    assert (statuses, await left_in_cycles(proxy)) == ([], [])


@pytest.mark.parametrize("ending", ["whole", "error frame", "broken", "silent", "client leaves", "operator"])
async def test_a_stream(start, backend, left_in_cycles, ending):
    proxy = await start(timeouts={"stall_s": 0.1} if ending == "silent" else {})
    reader, writer = await proxy.connect(wire(chat(stream=True), headers=CLOSE))
    (call := await backend.next_call()).start()
    call.send(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
    await reader.readuntil(b"data:")
    if ending in ("whole", "error frame"):
        call.send(b"data: [DONE]\n\n" if ending == "whole" else b'data: {"error":{"message":"a"}}\n\n')
        call.end()
    elif ending == "broken":
        call.die()
    elif ending == "client leaves":
        writer.close()
    elif ending == "operator":
        assert [each.cancel() for each in proxy.headway.tracker.in_flight.values()] == [True]
    assert await left_in_cycles(proxy) == []


@pytest.mark.parametrize(("fields", "status"), [({}, 200), ({"priority": 1, "a": [[]] * 600_000}, 400)])
async def test_one_that_a_child_reads(start, backend, left_in_cycles, fields, status):
    async def answer(call):
        call.reply()

    backend.handler = answer
    proxy = await start(backends=[{"url": backend.url, "kind": "vllm"}])
    assert await status_of(await proxy.connect(wire(chat("a" * 2**22, **fields), headers=CLOSE))) == status
    assert await left_in_cycles(proxy) == []
