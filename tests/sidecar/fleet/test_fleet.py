import asyncio

import pytest

from policies.queue_key import QueueKey
from tests.support.backend import NDJSON, ScriptedBackend
from tests.support.proxy import chat, eventually


def listing(*names):
    return {"models": [{"name": name} for name in names]}


@pytest.fixture
async def ollama():
    async with ScriptedBackend("ollama") as scripted:
        scripted.probes |= {"/api/tags": listing("a", "twin", "other"), "/api/ps": listing("a")}
        yield scripted


async def test_a_streaming_model_that_shares_anothers_runner_holds_nobody_back(start, ollama):
    proxy = await start(ollama)
    proxy.post(chat(model="twin"), "/api/chat")
    twin = await ollama.next_call()
    await proxy.enqueue(chat(model="a"), "/api/chat")
    twin.start(NDJSON)
    twin.send(b'{"message":{"content":"x"},"done":false}\n')
    assert (await ollama.next_call()).json["model"] == "a"


async def test_a_whole_answer_shows_a_shared_runner_too(start, ollama):
    proxy = await start(ollama)
    proxy.post(chat(model="twin", stream=False), "/api/chat")
    first = await ollama.next_call()
    for model in ("twin", "other"):
        await proxy.enqueue(chat(model=model, stream=False), "/api/chat")
    first.reply({"done": True})
    assert {(await ollama.next_call()).json["model"] for _ in range(2)} == {"twin", "other"}


async def test_a_model_that_a_running_request_evicted_is_no_alias(start, serve):
    ollama = await serve("ollama")
    ollama.probes |= {"/api/tags": listing("a", "b"), "/api/ps": listing("a")}
    proxy = await start(ollama)
    known = proxy.scheduler.backend("backend-1")
    proxy.post(chat(model="a"))
    await ollama.next_call()
    answer = proxy.post(chat(model="b"))
    (await ollama.next_call()).reply()
    await answer
    await eventually(lambda: known.loading is None)
    assert [known.needs_no_load(QueueKey(each)) for each in ("a:latest", "b:latest")] == [True, False]


async def test_no_slot_probe_is_sent_that_could_undo_a_load(start, serve):
    ollama = await serve("ollama")
    ollama.probes |= {"/api/tags": listing("a", "b"), "/api/ps": listing("a")}
    proxy = await start(ollama, slots="auto")
    for model in "ab":
        proxy.post(chat("900", model=model))
        await ollama.next_call()
    await proxy.enqueue(chat(model="a"))
    await asyncio.sleep(0.1)
    assert ollama.calls.empty()
    ollama.probes["/api/ps"] = listing("a", "b")
    assert (await ollama.next_call()).target == "/api/generate"
