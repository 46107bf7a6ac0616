import asyncio

from tests.support.proxy import chat, eventually, settings_for

STRICT = {
    "queue": {"max_requests": 1, "max_bytes": 200},
    "other_tenants": {"max_running": 1, "requests_per_minute": 1, "tokens_per_minute": 1},
}


async def test_no_slot_queue_or_tenant_limit_holds_or_refuses_but_all_is_reported(start, backend):
    proxy = await start(observe_only=True, **STRICT)
    pending = [proxy.post(chat("40 tokens")) for _ in range(6)]
    calls = [await backend.next_call() for _ in pending]
    metrics = (await proxy.admin("/metrics")).text
    assert 'headway_backend_slots{backend="backend-1"} 1.0' in metrics
    assert "headway_queued_work_seconds 0.0" not in metrics  # five wait inside the engine
    for call in calls:
        call.reply()
    for response in await asyncio.gather(*pending):
        assert (response.status_code, response.headers["x-headway-predicted-tokens"]) == (200, "40")
    assert not proxy.scheduler.preempts


async def test_ollama_gets_every_model_at_once_and_no_probe(start, serve):
    ollama = await serve("ollama")
    ollama.probes["/api/tags"] = {"models": [{"name": "a:latest"}, {"name": "b:latest"}]}
    proxy = await start(ollama, observe_only=True, slots="auto")
    for model in "abab":
        proxy.post(chat(model=model), "/api/chat")
    assert [(await ollama.next_call()).target for _ in range(4)] == ["/api/chat"] * 4
    await asyncio.sleep(0.3)
    assert ollama.calls.empty()


async def test_requests_are_spread_over_the_backends(start, serve):
    a, b = await serve(), await serve()
    proxy = await start(a, b, observe_only=True)
    for _ in range(6):
        proxy.post()
    await eventually(lambda: (a.calls.qsize(), b.calls.qsize()) == (3, 3))


async def test_a_clients_priority_passes_but_its_kv_transfer_does_not(start, serve):
    vllm = await serve("vllm")
    proxy = await start(observe_only=True, backends=[{"url": vllm.url, "priority": "lower-first"}])
    proxy.post(chat(priority=7), headers={"X-Vllm-Priority": "7"})
    call = await vllm.next_call()
    assert (call.json, call.header("x-vllm-priority")) == (chat(priority=7), "7")
    proxy.post(chat(kv_transfer_params={}))
    assert (await vllm.next_call()).json == chat()


async def test_a_reload_turns_it_on_and_off(proxy, backend):
    proxy.post()
    await backend.next_call()
    await proxy.enqueue()
    proxy.headway.reconfigure(settings_for(backend, observe_only=True))
    await backend.next_call()
    proxy.headway.reconfigure(settings_for(backend))
    await proxy.enqueue()
    assert backend.calls.empty()
