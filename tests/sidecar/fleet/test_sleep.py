"""A backend that is asleep passes its health check, and gets no request that one which is awake can take."""

import asyncio

import pytest

from tests.sidecar.fleet.canned import listing
from tests.support.backend import PROBES
from tests.support.proxy import chat, eventually

_GAUGE = b'vllm:engine_sleep_state{engine="0",sleep_state="%b"} %d\n'


def vllm_gauge(asleep):
    states = _GAUGE % (b"awake", not asleep) + _GAUGE % (b"discard_all", 0)
    return PROBES["vllm"] | {"/metrics": PROBES["vllm"]["/metrics"] + states}


def vllm_route(asleep):
    return {"/v1/models": PROBES["vllm"]["/v1/models"], "/is_sleeping": {"is_sleeping": asleep}}


def llama(asleep, context_tokens=4096, slots=6):
    props = {
        "total_slots": slots,
        "is_sleeping": asleep,
        "default_generation_settings": {"n_ctx": context_tokens},
    }
    return {"/props": props, "/v1/models": listing("m")}


@pytest.fixture
def fleet(serve, start):
    async def start_fleet(*pages, **settings):
        backends = [await serve() for _ in pages]
        for backend, probes in zip(backends, pages, strict=True):
            backend.probes, backend.handler = probes, answer
        return await start(*backends, slots="auto", **settings), backends

    return start_fleet


async def answer(call):
    call.reply()


async def used(proxy, body=None):
    responses = await asyncio.gather(*(proxy.post(body) for _ in range(6)))
    assert [each.status_code for each in responses] == [200] * 6
    return {each.headers["x-headway-backend"] for each in responses}


@pytest.mark.parametrize("engine", [vllm_gauge, vllm_route, llama])
async def test_requests_follow_whichever_is_awake(fleet, engine):
    proxy, (first, second) = await fleet(engine(True), engine(False))
    assert await used(proxy) == {"backend-2"}
    first.probes, second.probes = engine(False), engine(True)
    await proxy.fleet.check_now(list(proxy.fleet.backends.values()))
    assert await used(proxy) == {"backend-1"}


@pytest.mark.parametrize("routing", ["expected-finish", "round-robin", "least-requests"])
async def test_one_that_wakes_by_itself_gets_the_first_request_that_would_wait(fleet, routing):
    proxy, (asleep, awake) = await fleet(llama(True), llama(False, slots=2), routing=routing)
    asleep.handler = awake.handler = None
    for backend in (awake, awake, asleep):
        proxy.post()
        await backend.next_call()


async def test_a_sleeping_vllm_gets_no_request_however_busy_the_other_is(fleet):
    proxy, (asleep, awake) = await fleet(vllm_gauge(True), llama(False, slots=1))
    asleep.handler = awake.handler = None
    proxy.post()
    running = await awake.next_call()
    await proxy.enqueue()
    running.reply()
    await awake.next_call()
    assert asleep.calls.empty()


async def test_a_call_that_does_not_queue_leaves_it_asleep(fleet):
    proxy, (asleep, _) = await fleet(llama(True), llama(False))
    asleep.handler = None
    assert (await proxy.post({"model": "m", "content": "hi"}, "/tokenize")).status_code == 200
    assert asleep.calls.empty()


@pytest.mark.parametrize("engine", [vllm_gauge, llama])
async def test_when_all_are_asleep_they_are_asked_anyway(fleet, engine):
    proxy, _ = await fleet(engine(True), engine(True))
    assert await used(proxy) == {"backend-1", "backend-2"}


async def test_one_that_wakes_by_itself_is_asked_before_one_that_does_not(fleet):
    proxy, _ = await fleet(vllm_gauge(True), llama(True))
    assert await used(proxy) == {"backend-2"}


async def test_one_that_wakes_by_itself_is_woken_for_a_prompt_that_fits_no_other(fleet):
    proxy, _ = await fleet(llama(False, 512), llama(True, 32768))
    assert await used(proxy) == {"backend-1"}
    assert await used(proxy, chat("word " * 4000)) == {"backend-2"}


async def test_errors_neither_move_a_request_to_a_sleeping_vllm_nor_eject_the_other(fleet):
    async def overloaded(call):
        call.reply(status=503)

    proxy, (_, awake) = await fleet(vllm_gauge(True), vllm_gauge(False))
    awake.handler = overloaded
    assert [(await proxy.post()).status_code for _ in range(5)] == [503] * 5


async def test_a_sleeping_llama_server_is_probed_no_more_often_than_usual_until_it_is_asked(fleet):
    proxy, (backend,) = await fleet(llama(True))
    (engine,) = (each.engine for each in proxy.fleet.backends.values())
    backend.probes, backend.handler = llama(False), None
    await asyncio.sleep(1.5)
    assert engine.sleep
    proxy.post()
    await eventually(lambda: not engine.sleep, timeout_s=2)
