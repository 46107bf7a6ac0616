"""Which requests to Ollama are given the `num_ctx` of a runner in use."""

import gzip
import json

import pytest

from tests.support.proxy import chat

LARGE_SEED = 2**64 + 1


@pytest.fixture
async def ollama(serve):
    backend = await serve("ollama")
    backend.probes["/api/tags"] = backend.probes["/api/ps"] = {"models": [{"name": "m:latest"}]}
    return backend


async def second_call(proxy, ollama, body, path="/api/chat", **options):
    for each in (chat(options={"num_ctx": 9000}), "/api/chat", {}), (body, path, options):
        request = proxy.post(*each[:2], **each[2])
        (call := await ollama.next_call()).reply()
        await request
    return call


async def test_nothing_else_in_the_body_changes(start, ollama):
    body = {"options": {"seed": LARGE_SEED, "num_ctx": 8933, "top_p": 0.9}, **chat("naïve")}
    packed = gzip.compress(json.dumps(body).encode())
    call = await second_call(
        await start(ollama), ollama, None, content=packed, headers={"Content-Encoding": "gzip"}
    )
    body["options"]["num_ctx"] = 9000
    assert (json.dumps(call.json), call.header("content-encoding")) == (json.dumps(body), None)


@pytest.mark.parametrize(
    ("settings", "path", "body"),
    [
        ({}, "/api/embed", {"model": "m", "input": "It is cut to the context."}),
        ({}, "/api/generate", {"model": "m"}),  # it only loads the model
        ({"observe_only": True}, "/api/chat", chat()),
    ],
)
async def test_some_keep_their_own(start, ollama, settings, path, body):
    body = body | {"options": {"num_ctx": 8933}}
    assert (await second_call(await start(ollama, **settings), ollama, body, path)).json == body


async def test_a_context_that_cannot_be_loaded_fails_no_other_tenant(start, ollama):
    proxy = await start(ollama, tenants=[{"name": each, "keys": [each]} for each in "ab"], preempt="off")
    proxy.post(chat(options={"num_ctx": 10**7}), "/api/chat", headers={"X-Api-Key": "a"})
    loading = await ollama.next_call()
    await proxy.enqueue(chat(options={"num_ctx": 2048}), "/api/chat", headers={"X-Api-Key": "b"})
    ollama.probes["/api/ps"] = {"models": []}
    loading.reply({"error": "model requires more system memory"}, 500)
    assert (await ollama.next_call()).json["options"] == {"num_ctx": 2048}
