"""A request that has an effect reaches a backend once. With retries off, so does every request."""

import pytest

from policies.job import Interruption
from tests.support.proxy import CHAT, chat, eventually

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
RETRIES_OFF = [{"max_retries": 0}, {"budget": 0}]
WORK_WITH_AN_EFFECT = [
    (RESPONSES, {"input": "hi"}),
    (RESPONSES, {"input": "hi", "store": False, "tools": [{"type": "mcp"}]}),
    (CHAT, chat(store=True, stream=True)),
    (MESSAGES, chat(mcp_servers=[{"name": "mail"}])),
    (MESSAGES, chat(tools=[{"type": "code_execution_20250825"}])),
    ("/unknown", chat()),
]
WITH_AN_EFFECT = [
    *(("POST", *each) for each in WORK_WITH_AN_EFFECT),
    ("POST", "/api/pull", {"model": "m"}),
    ("POST", "/api/create", {"model": "m"}),
    ("DELETE", "/api/delete", {"model": "m"}),
    ("POST", "/v1/files", {}),
    ("POST", "/v1/chat/completions/control", {"id": "a"}),
    ("POST", "/v1/responses/resp_1/cancel", None),
    ("GET", "/flush_cache", None),
]
WITHOUT = [
    ("POST", CHAT, chat()),
    ("POST", RESPONSES, {"input": "hi", "store": False}),
    ("POST", MESSAGES, chat(tools=[{"name": "the client runs this"}])),
    ("GET", "/v1/models", None),
]


async def send_after_a_warm_up(proxy, backend, method, path, body, then):
    """Returns the status, and the calls that the request caused. `then` says if a call is answered."""
    calls = []

    async def handle(call):
        calls.append(call)
        call.reply() if len(calls) == 1 or then(call, calls[0]) else call.die()

    backend.handler = handle
    await proxy.post()
    return (await proxy.http.request(method, path, json=body)).status_code, calls[1:]


def never(*_):
    return False


def on_a_new_connection(call, first):
    return call.connection != first.connection


@pytest.mark.parametrize(("method", "path", "body"), WITH_AN_EFFECT)
async def test_a_dropped_request_with_an_effect_is_not_sent_again(proxy, backend, method, path, body):
    status, calls = await send_after_a_warm_up(proxy, backend, method, path, body, never)
    assert (status, len(calls)) == (502, 1)


@pytest.mark.parametrize("retries", RETRIES_OFF)
@pytest.mark.parametrize(("method", "path", "body"), WITHOUT)
async def test_with_retries_off_no_dropped_request_is_sent_again(start, backend, retries, method, path, body):
    status, calls = await send_after_a_warm_up(
        await start(retries=retries), backend, method, path, body, never
    )
    assert (status, len(calls)) == (502, 1)


@pytest.mark.parametrize("retries", [{}, RETRIES_OFF[0]])
@pytest.mark.parametrize(("method", "path", "body"), [*WITHOUT, WITH_AN_EFFECT[0], WITH_AN_EFFECT[-1]])
async def test_a_server_that_closes_idle_connections_fails_no_request(
    start, backend, retries, method, path, body
):
    proxy = await start(retries=retries)
    status, _ = await send_after_a_warm_up(proxy, backend, method, path, body, on_a_new_connection)
    assert status == 200


@pytest.mark.parametrize(("path", "body"), WORK_WITH_AN_EFFECT)
async def test_a_request_with_an_effect_does_not_move(start, backend, serve, path, body):
    (other := await serve()).calls = backend.calls
    pending = (await start(backend, other)).post(body, path)
    (await backend.next_call()).die()
    await eventually(lambda: pending.done() or backend.calls.qsize())
    assert backend.calls.empty()


@pytest.mark.parametrize(
    ("path", "body", "retries", "interruption"),
    [
        *((*each, {}, Interruption.NONE) for each in WORK_WITH_AN_EFFECT[1:]),
        (*WORK_WITH_AN_EFFECT[0], {}, Interruption.PAUSE),  # llama-server stores no response
        (RESPONSES, {"input": "hi", "seed": 1}, {}, Interruption.NONE),
        (CHAT, chat(seed=1), RETRIES_OFF[0], Interruption.NONE),
        (CHAT, chat(seed=1), {}, Interruption.RESTART),
    ],
)
async def test_it_is_neither_restarted_nor_paused(start, serve, path, body, retries, interruption):
    proxy = await start(backend := await serve("llama.cpp"), retries=retries)
    proxy.post(body, path)
    await backend.next_call()
    assert [job.progress.interruption for job in proxy.scheduler.running()] == [interruption]
