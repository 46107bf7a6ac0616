"""llama-swap, whose pages here follow its source, and the corners of llama-server's router."""

import httpx
import pytest

from policies.queue_key import QueueKey
from tests.sidecar.fleet.canned import engine_for, listing, work_for
from tests.support.proxy import chat, eventually


def swap_entry(name, **about):
    return {"id": name, "owned_by": "llama-swap", "meta": {"llamaswap": {"type": "model"} | about}}


def swap(*running):
    entries = [
        swap_entry("big", aliases=["gpt-4o"]),
        swap_entry("gpt-4o", type="alias", modelID="big"),
        swap_entry("small"),
        swap_entry("far/away", type="peer"),
    ]
    processes = [dict(zip(("model", "state", "cmd"), each, strict=True)) for each in running]
    return {
        "/api/version": {"version": "250"},
        "/v1/models": {"data": entries},
        "/running": {"running": processes},
    }


async def test_llama_swap_is_not_taken_for_ollama():
    engine = await engine_for(swap(("big", "ready", "llama-server"), ("small", "starting", "llama-server")))
    assert (engine.kind, engine.version) == ("llama-swap", "250")
    assert [engine.queue_key(work_for(name)).model for name in ("gpt-4o", "small")] == ["big", "small"]
    assert ("big" in engine.loaded, "small" in engine.loaded) == (True, False)
    capacity = engine.capacity()
    assert ("far/away" in capacity.models, "far/away" in capacity.installed) == (True, False)


async def test_llama_swap_that_lists_no_processes_still_has_its_models():
    pages = {"/api/version": {"version": "1"}, "/v1/models": listing("a", "b", owned_by="llama-swap")}
    capacity = (await engine_for(pages)).capacity()
    assert (capacity.models >= {"a", "b"}, capacity.slots, capacity.slots_by_queue) == (True, 10, {})


@pytest.mark.parametrize(
    ("command", "slots", "context_tokens"),
    [
        ("/opt/llama-server --port 5800 -m big.gguf", 4, None),
        ("llama-server -c 8192 -np -1", 4, 8192),
        ("llama-server\n  --parallel 2\n  # -np 8\n  --ctx-size 8192\n", 2, 4096),
        ("llama-server -np 8 -c 8192 --kv-unified -np 2", 2, 8192),
        ("docker run --rm ghcr.io/ggml-org/llama.cpp:server -np 3 -c 0", 3, None),
        ("vllm serve big --max-num-seqs=6 --max-model-len 4096", 6, 4096),
        ("sh -c ./serve.sh", 10, None),
    ],
)
async def test_llama_swaps_sizes_come_from_its_commands_and_are_remembered(command, slots, context_tokens):
    engine = await engine_for(pages := swap(("big", "ready", command)))
    pages |= swap()
    await engine.refresh()
    capacity = engine.capacity()
    assert (capacity.slots_by_queue[QueueKey("big")], capacity.context_tokens.get("big")) == (
        slots,
        context_tokens,
    )


async def test_llama_swap_gets_a_models_slots_and_no_probe_that_would_start_one(start, backend):
    backend.probes = swap()
    proxy = await start(slots="auto")
    for _ in range(4):
        proxy.post(chat(model="gpt-4o"))
    await backend.next_call()
    backend.probes = swap(("big", "ready", "llama-server -np 3"))
    await eventually(lambda: backend.calls.qsize() == 2 and proxy.scheduler.waiting_count == 1)
    unrouted = ("/headway/", "/extras/")  # it answers 404 to these
    assert {call.target for call in backend.probed if not call.target.startswith(unrouted)} == {*swap()}


def router(states, **props):
    def props_page(request):
        if "model" not in request.url.params:
            return httpx.Response(200, json={"role": "router"} | props, headers={"Server": "llama.cpp"})
        assert request.url.params["autoload"] == "false"
        return httpx.Response(500)  # its server has just died

    entries = [
        {"id": name, "status": {"value": state, "args": ["-np", "2"]}} for name, state in states.items()
    ]
    return {"/props": props_page, "/v1/models": {"data": entries}}


async def test_a_router_that_loads_nothing_by_itself_offers_only_what_it_has_started():
    engine = await engine_for(
        router({"a": "loaded", "b": "sleeping", "c": "unloaded"}, models_autoload=False)
    )
    capacity = engine.capacity()
    assert (capacity.models | capacity.installed) & {"a", "b", "c"} == {"a", "b"}
    assert (engine.models_in_memory(), capacity.slots_by_queue[QueueKey("a")]) == (["a"], 2)


@pytest.mark.parametrize(("slots", "kv_tokens"), [(4, 512), (3, 1536)])
async def test_llama_servers_default_slots_share_one_cache(slots, kv_tokens):
    props = {"total_slots": slots, "default_generation_settings": {"n_ctx": 512}}
    assert (await engine_for({"/props": props})).capacity().kv_tokens == kv_tokens


async def test_llama_swap_can_be_named_as_a_kind(start, backend):
    backend.probes = {"/v1/models": listing("a", "b")}
    proxy = await start(backends=[{"url": backend.url, "kind": "llama-swap"}])
    (shown,) = (await proxy.admin("/api/v1/backends")).json()["backends"]
    assert (shown["kind"], shown["models"]) == ("llama-swap", ["a", "b"])
