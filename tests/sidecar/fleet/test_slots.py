import asyncio

import pytest

from tests.support.backend import ScriptedBackend
from tests.support.proxy import chat, eventually


def slots(proxy):
    return proxy.headway.fleet.backends["backend-1"].engine.known_slots()


@pytest.mark.parametrize(("kind", "expected"), [("ollama", 1), ("llama.cpp", 3), ("openai", 256)])
async def test_detection(start, kind, expected):
    async with ScriptedBackend(kind) as backend:
        proxy = await start(backend, slots="auto")
        assert proxy.headway.fleet.backends["backend-1"].engine.kind == kind
        assert slots(proxy) == expected


async def test_a_backend_that_starts_later_is_detected(start):
    async with ScriptedBackend("llama.cpp") as backend:
        await backend.stop()
        proxy = await start(backend, slots="auto")
        await backend.start()
        await eventually(lambda: slots(proxy) == 3)
        assert (await proxy.admin("/readyz")).status_code == 200


@pytest.mark.parametrize("real_slots", [1, 4])
async def test_ollamas_slots_are_found_from_unstreamed_traffic(start, real_slots):
    gate, probes, waiting_probes = asyncio.Semaphore(real_slots), [], []

    async def handle(call):
        is_probe = call.target == "/api/generate"
        if is_probe:
            (waiting_probes if gate.locked() else probes).append(call.json)
        async with gate:
            if is_probe:
                call.reply()
            else:
                await call.hung_up.wait()

    async with ScriptedBackend("ollama") as backend:
        backend.handler = handle
        proxy = await start(backend, slots="auto")
        for _ in range(8):
            proxy.post(chat("900", options={"num_ctx": 512, "seed": 1}, stream=False), "/api/chat")
        await eventually(lambda: waiting_probes)
        assert slots(proxy) == real_slots
        assert proxy.scheduler.waiting_count == 8 - real_slots
        assert waiting_probes[0]["options"] == {"num_ctx": 512, "num_predict": 1}


async def test_ollamas_slots_are_per_model_and_cloud_models_use_none(start):
    async with ScriptedBackend("ollama") as backend:
        backend.probes["/api/ps"] = {"models": [{"name": "a:latest"}, {"name": "b:latest"}]}
        proxy = await start(backend)
        for model in ("a", "b", "big:120b-cloud", "big:120b-cloud"):
            proxy.post(chat(model=model))
            assert (await backend.next_call()).json["model"] == model
        await proxy.enqueue(chat(model="A:latest"))


async def test_half_an_emoji_does_not_hide_the_model(start):
    async with ScriptedBackend("ollama") as backend:
        proxy = await start(backend)
        proxy.post()
        await backend.next_call()
        await proxy.enqueue(content=b'{"model":"m","prompt":"\\ud83d \xff"}')


async def test_a_server_error_during_detection_decides_nothing(start):
    async with ScriptedBackend("ollama") as backend:
        backend.probe_status = 500
        proxy = await start(backend, slots="auto", detected=False)
        watched = proxy.headway.fleet.backends["backend-1"]
        assert not watched.detected
        backend.probe_status = 200
        await eventually(lambda: watched.detected)
        assert watched.engine.kind == "ollama"
