import asyncio
import json
import random

import httpx
import psutil
import pytest

from policies.job import Outcome
from tests.support.backend import NDJSON, SSE, ScriptedBackend
from tests.support.proxy import CHAT, chat, eventually, wire

# path, stream type, a frame, where the error's message is
CODECS = [
    (CHAT, SSE, b'data: {"choices":[{"finish_reason":null}]}\n\n', lambda body: body["error"]["message"]),
    ("/v1/responses", SSE, b"event: a\ndata: {}\n\n", lambda body: body["error"]["message"]),
    ("/v1/messages", SSE, b"event: a\ndata: {}\n\n", lambda body: body["error"]["message"]),
    ("/completion", SSE, b'data: {"stop":false}\n\n', lambda body: body["error"]["message"]),
    ("/unknown", NDJSON, b'{"done":false}\n', lambda body: body["error"]["message"]),
    ("/api/chat", NDJSON, b'{"done":false}\n', lambda body: body["error"]),
]
each_codec = pytest.mark.parametrize(("path", "kind", "frame", "message"), CODECS, ids=[d[0] for d in CODECS])


def last_frame(content):
    return json.loads(content.strip().splitlines()[-1].removeprefix(b"data: "))


@each_codec
async def test_down_then_back(proxy, backend, path, kind, frame, message):
    await backend.stop()
    response = await proxy.post(path=path)
    assert response.status_code == 502
    assert message(response.json()) == "headway: backend-1 is unreachable (connection refused)"
    assert (await proxy.admin("/readyz")).status_code == 503

    await backend.start()
    pending = proxy.post(path=path)
    (await backend.next_call()).reply()
    assert (await pending).status_code == 200
    await eventually(lambda: proxy.headway.fleet.ready)


@each_codec
@pytest.mark.parametrize("fault", ["dies", "hangs"])
async def test_a_broken_stream_ends_with_a_whole_error_frame(
    start, backend, fault, path, kind, frame, message
):
    proxy = await start(timeouts={"stall_s": 0.2})
    pending = proxy.post(path=path)
    call = await backend.next_call()
    call.start(kind)
    call.send(frame + frame[:9])
    if fault == "dies":
        call.die()
    content = (await pending).content

    assert content.startswith(frame)
    assert content.count(frame[:9]) == 1
    assert b"[DONE]" not in content
    assert ("middle of its answer" if fault == "dies" else "nothing for 0.2 s") in message(
        last_frame(content)
    )
    record = await proxy.record()
    counted = 0 if path == "/unknown" else 1  # its frames may hold anything, so it is charged by time
    assert (record.outcome, record.output_tokens) == (Outcome.BACKEND_FAILED, counted)


async def test_an_sse_stream_that_just_stops_is_an_error(proxy, backend):
    pending = proxy.post()
    call = await backend.next_call()
    call.start()
    call.send(CODECS[0][2])
    call.end()
    assert "before the answer was finished" in last_frame((await pending).content)["error"]["message"]


async def test_the_backends_own_stream_error_is_not_doubled(proxy, backend):
    pending = proxy.post()
    call = await backend.next_call()
    call.start()
    call.send(error := b'data: {"error":{"code":500}}\n\n')
    call.end()
    assert (await pending).content == error
    assert (await proxy.record()).outcome is Outcome.BACKEND_ERROR


async def test_a_hung_backend_gets_504_and_is_unready_until_it_answers(start, backend):
    proxy = await start(timeouts={"response_s": 0.3})
    response = await proxy.post()
    assert (response.status_code, "within 0.3 s" in response.text) == (504, True)
    await asyncio.wait_for((await backend.next_call()).hung_up.wait(), 5)
    assert (await proxy.admin("/readyz")).status_code == 503

    proxy.post()
    (await backend.next_call()).reply()
    await eventually(lambda: proxy.headway.fleet.ready)


async def test_garbage_gets_502(proxy, backend):
    pending = proxy.post()
    (await backend.next_call()).raw(b"-ERR unknown command\r\n")
    response = await pending
    assert (response.status_code, "not HTTP" in response.text) == (502, True)


async def test_half_a_body_is_never_passed_off_as_whole(proxy, backend):
    pending = proxy.post()
    call = await backend.next_call()
    call.start("application/json")
    call.send(b'{"half":')
    call.die()
    with pytest.raises(httpx.RemoteProtocolError):
        await pending


async def test_an_unreachable_backend_costs_no_request_while_another_is_up(start, backend):
    async with ScriptedBackend() as other:
        proxy = await start(backend, other)
        await backend.stop()
        pending = proxy.post()
        (await other.next_call()).reply()
        assert (await pending).headers["x-headway-backend"] == "backend-2"


class Raises:
    def predict(self, prompt):
        raise KeyError(prompt.turns[0].text)


class NotANumber:
    def predict(self, prompt):
        return (float("nan"),) * 4


@pytest.mark.parametrize("name", ["Raises", "NotANumber"])
async def test_a_broken_predictor_costs_no_request_and_leaks_no_prompt(start, backend, caplog, name):
    proxy = await start(predictor=f"{__name__}:{name}")
    for _ in range(2):
        pending = proxy.post(chat("my secret"))
        (await backend.next_call()).reply()
        assert (await pending).status_code == 200
    assert caplog.text.count("the predictor raised") == 1
    assert "secret" not in caplog.text


@pytest.mark.parametrize("phase", ["before headers", "streaming"])
async def test_a_client_that_leaves_frees_the_backend(proxy, backend, phase):
    reader, writer = await proxy.connect(wire())
    call = await backend.next_call()
    if phase == "streaming":
        call.start()
        call.send(b"data: 1\n\ndata: 2\n\n")
        await reader.readuntil(b"data: 2")
    writer.close()
    await asyncio.wait_for(call.hung_up.wait(), 5)
    record = await proxy.record()
    assert (record.outcome, record.output_tokens) == (Outcome.CANCELLED, 2 if phase == "streaming" else 0)


async def test_a_client_that_leaves_on_the_last_frame_was_served(proxy, backend):
    reader, writer = await proxy.connect(wire())
    call = await backend.next_call()
    call.start()
    call.send(b"data: {}\n\ndata: [DONE]\n\n")
    await reader.readuntil(b"[DONE]")
    writer.close()
    assert (await proxy.record()).outcome is Outcome.COMPLETED


async def test_an_abandoned_waiter_never_runs(proxy, backend):
    proxy.post()
    running = await backend.next_call()
    (await proxy.enqueue(chat("1 abandoned"))).cancel()
    await eventually(lambda: proxy.records)
    await proxy.enqueue(chat("900 patient"))
    running.reply()
    assert (await backend.next_call()).json == chat("900 patient")


@pytest.mark.slow
async def test_a_thousand_random_cancellations_leave_nothing_behind(start, backend):
    rng, proxy = random.Random(1), await start(slots=12)
    headway, port = proxy.headway, httpx.URL(proxy.headway.url).port

    async def answer(call):
        await asyncio.sleep(rng.uniform(0, 0.004))
        call.start()
        for _ in range(4):
            await asyncio.sleep(0.002)
            call.send(b"data: {}\n\n")
        call.send(b"data: [DONE]\n\n")
        call.end()

    async def client(numbers):
        for number in numbers:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            request = wire(chat(str(rng.randrange(500))), headers=f"X-Request-Id: {number}\r\n")
            point = rng.choice(["sending", "sent", "waiting", b"\r\n\r\n", b"data: {}", b"[DONE]"])
            writer.write(request[: rng.randrange(len(request))] if point == "sending" else request)
            if isinstance(point, bytes):
                await reader.readuntil(point)
            elif point != "sent":
                await asyncio.sleep(rng.uniform(0, 0.02))
            rng.choice([writer.close, writer.transport.abort])()

    def proxy_sockets():
        return [each for each in psutil.Process().net_connections() if each.raddr and each.laddr.port == port]

    backend.handler = answer
    tasks, probe_connections = len(asyncio.all_tasks()), len(backend.writers)
    await asyncio.gather(*(client(range(first, 1000, 40)) for first in range(40)))
    # First, since a client that leaves in the middle of its head has no task to wait for.
    await eventually(lambda: not (proxy_sockets() or proxy.headway.server.connections))
    await eventually(lambda: len(backend.writers) <= probe_connections and len(asyncio.all_tasks()) <= tasks)

    assert (proxy.scheduler.waiting_count, list(proxy.scheduler.running())) == (0, [])
    assert headway.budget.held_bytes == 0
    assert len({record.id for record in proxy.records}) == len(proxy.records)
    left = {
        (r.backend is not None, r.output_tokens > 0) for r in proxy.records if r.outcome is Outcome.CANCELLED
    }
    assert left == {(False, False), (True, False), (True, True)}  # waiting, dispatched, streaming


async def test_draining_finishes_running_and_waiting_requests(proxy, backend):
    running, call = proxy.post(), await backend.next_call()
    waiting = await proxy.enqueue()
    drained = asyncio.create_task(proxy.headway.drain())
    assert (await proxy.admin("/readyz")).json() == {"detail": "draining"}
    call.reply()
    (await backend.next_call()).reply()
    assert [(await each).status_code for each in (running, waiting)] == [200, 200]
    await asyncio.wait_for(drained, 5)


async def test_requests_that_outlast_the_drain_are_told(start, backend):
    proxy = await start(timeouts={"drain_s": 0.1})
    running, call = proxy.post(), await backend.next_call()
    call.start()
    waiting = await proxy.enqueue()
    await proxy.headway.drain()
    await proxy.headway.__aexit__()
    assert "shutting down" in last_frame((await running).content)["error"]["message"]
    assert (await waiting).status_code == 503
