"""A prompt goes to a backend whose context it fits, and is never refused on our estimate of its size."""

import asyncio

import pytest

from tests.sidecar.fleet.canned import listing
from tests.support.proxy import chat

LONG = chat("word " * 4000)
BOTH = {"backend-1", "backend-2"}


def vllm(tokens):
    return {"/v1/models": listing("m", owned_by="vllm", max_model_len=tokens)}


def sglang(tokens):
    return {"/v1/models": listing("m", owned_by="sglang", max_model_len=tokens)}


def llama(tokens):
    props = {"total_slots": 1, "default_generation_settings": {"n_ctx": tokens}}
    return {"/props": props, "/v1/models": listing("m")}


def ollama(tokens):
    models = {"models": [{"name": "m:latest", "context_length": tokens}]}
    return {"/api/version": {"version": "0.24.0"}, "/api/tags": models, "/api/ps": models}


def other(tokens):
    return {"/v1/models": listing("m", context_length=tokens)}


async def answer(call):
    call.reply()


async def backends_with(serve, *pages, handler=answer):
    backends = [await serve() for _ in pages]
    for backend, probes in zip(backends, pages, strict=True):
        backend.probes, backend.handler = probes, handler
    return backends


async def used(proxy, body):
    responses = await asyncio.gather(*(proxy.post(body) for _ in range(6)))
    assert [each.status_code for each in responses] == [200] * 6
    return {each.headers["x-headway-backend"] for each in responses}


@pytest.mark.parametrize(
    ("small", "large"),
    [(vllm, vllm), (sglang, sglang), (llama, llama), (ollama, ollama), (other, other), (vllm, ollama)],
)
async def test_a_long_prompt_goes_where_it_fits(serve, start, small, large):
    proxy = await start(*await backends_with(serve, small(512), large(32768)))
    assert await used(proxy, chat()) == BOTH
    assert await used(proxy, LONG) == {"backend-2"}


@pytest.mark.parametrize(
    ("contexts", "expected"),
    [
        pytest.param((512, 1024), {"backend-2"}, id="none fits, so the largest answers"),
        pytest.param((512, 512), BOTH, id="none fits, and they are alike"),
        pytest.param((6000, 32768), {"backend-2"}, id="our estimate may be too low"),
        pytest.param((16384, 32768), BOTH, id="both fit"),
        pytest.param((512, None), {"backend-2"}, id="one that does not say may fit"),
        pytest.param((32768, None), BOTH, id="and is not passed over"),
    ],
)
async def test_what_counts_as_fitting(serve, start, contexts, expected):
    proxy = await start(*await backends_with(serve, *map(vllm, contexts)), routing="round-robin")
    assert await used(proxy, LONG) == expected


@pytest.mark.parametrize(("engine", "expected"), [(vllm, {"backend-2"}), (llama, BOTH)])
async def test_the_token_limit_counts_where_the_engine_would_refuse_it(serve, start, engine, expected):
    proxy = await start(*await backends_with(serve, engine(2048), engine(32768)))
    assert await used(proxy, chat(max_tokens=8000)) == expected


async def test_a_prompt_that_waits_for_the_large_backend_holds_up_no_other(serve, start):
    small, large = await backends_with(serve, vllm(512), vllm(32768), handler=None)
    proxy = await start(small, large, policy="fifo")
    proxy.post(LONG)
    running = await large.next_call()
    await proxy.enqueue(LONG)
    proxy.post(chat("short"))
    assert b"short" in (await small.next_call()).body
    running.reply()
    assert (await large.next_call()).json == LONG


async def test_a_prompt_that_should_fit_the_smaller_backend_does_not_wait_for_the_larger(serve, start):
    smaller, larger = await backends_with(serve, llama(8192), llama(16384), handler=None)
    proxy = await start(smaller, larger)
    for backend in (larger, smaller):
        proxy.post(LONG)
        await backend.next_call()


async def test_a_long_prompt_does_not_make_another_ollama_load_the_model(serve, start):
    proxy = await start(*await backends_with(serve, ollama(4096) | {"/api/ps": {"models": []}}, ollama(4096)))
    assert (await proxy.post(LONG)).headers["x-headway-backend"] == "backend-2"
