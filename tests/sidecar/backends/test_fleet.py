import pytest

from tests.support.backend import NDJSON, ScriptedBackend
from tests.support.proxy import chat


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
