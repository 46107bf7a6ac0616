"""Detection, models and model queues. SGLang's pages follow its source; vLLM's are captures."""

import json

import httpx
import pytest

from policies.queue_key import QueueKey
from sidecar.engines.base import Call, Unhealthy
from sidecar.engines.registry import engine_class, queue_key_among
from sidecar.engines.resumption import find_resumption
from sidecar.protocols.continuations.base import CHAT_PATH
from sidecar.protocols.continuations.openai import ChatContinuation
from sidecar.protocols.unpausable import Unpausable
from tests.sidecar.fleet.canned import CAPTURES, captured_vllm, client_for, engine_for, listing, work_for

SGLANG = {
    "/v1/models": {
        "data": [
            {"id": "org/big", "root": "org/big", "owned_by": "sglang"},
            {"id": "sql", "root": "adapters/sql", "parent": "org/big", "owned_by": "sglang"},
        ]
    },
    "/server_info": {
        "version": "1.0.1",
        "enable_lora": True,
        "max_loras_per_batch": 8,
        "max_total_num_tokens": 1000,
        "dp_size": 2,
        "enable_priority_scheduling": True,
    },
}


def llama(name, slots=4):
    props = {"total_slots": slots, "default_generation_settings": {"n_ctx": 512}}
    return {"/props": props, "/v1/models": listing(name)}


def ollama(*names):
    return {"/api/version": {"version": "1"}, "/api/tags": {"models": [{"name": name} for name in names]}}


@pytest.mark.parametrize(
    ("pages", "kind"),
    [
        (captured_vllm(), "vllm"),
        (captured_vllm() | {"/metrics": 404}, "vllm"),
        (captured_vllm() | {"/v1/models": 401}, "vllm"),
        (captured_vllm() | {"/v1/models": 401, "/metrics": ""}, "vllm"),
        (SGLANG, "sglang"),
        ({"/v1/models": 401, "/version": 401, "/metrics": "sglang_num_running_reqs 0\n"}, "sglang"),
        ({"/v1/models": listing("a"), "/version": {"version": "1"}}, "openai"),
        ({"/v1/models": 401, "/metrics": 500}, "openai"),
        ({"/v1/models": {"data": [7, {"id": 7}, {"id": "a", "root": [], "aliases": 7}]}}, "openai"),
    ],
)
async def test_detection(pages, kind):
    assert (await engine_for(pages)).kind == kind
    assert engine_class(kind)(client_for(pages), None).kind == kind


@pytest.mark.parametrize(("slots", "expected"), [(None, (256, True)), (7, (7, False))])
async def test_what_vllm_can_take(slots, expected):
    engine = await engine_for(captured_vllm(), slots)
    capacity = engine.capacity()
    assert (capacity.slots, capacity.adaptive) == expected
    assert (capacity.kv_tokens, capacity.adapters, capacity.max_adapters) == (46592, {"tuned"}, 2)
    assert engine.version == "0.32.0"


async def test_vllm_whose_engine_has_died_is_unhealthy():
    with pytest.raises(Unhealthy, match="503"):
        await engine_for(captured_vllm() | {"/health": 503})


async def test_sglang_gives_its_setup_without_metrics():
    engine = await engine_for(SGLANG)
    assert (engine.capacity().kv_tokens, engine.capacity().max_adapters) == (2000, 8)
    assert (engine.version, engine.priority_order) == ("1.0.1", "higher-first")


async def test_llama_server_is_adaptive_only_if_it_will_not_say():
    told = (await engine_for(llama("a"))).capacity()
    untold = (await engine_for(llama("a", slots=None))).capacity()
    assert (told.slots, told.adaptive, told.kv_tokens) == (4, False, 512)
    assert untold.adaptive


@pytest.mark.parametrize(
    ("pages", "model", "queue_key", "adapter"),
    [
        (captured_vllm(), "other-name", "smol", None),
        (captured_vllm(), "tuned", "smol", "tuned"),
        (captured_vllm(), "unlisted", "", None),
        (SGLANG, "org/big:sql", "org/big", "sql"),
        (SGLANG, "sql", "org/big", None),
        ({"/v1/models": listing("a", "b c")}, "b c", "b_c", None),
        ({"/v1/models": listing("a", aliases=["b"])}, "b", "a", None),
    ],
)
async def test_queues_and_adapters(pages, model, queue_key, adapter):
    engine = await engine_for(pages)
    assert (engine.queue_key(work_for(model)), engine.adapter(work_for(model))) == (
        QueueKey(queue_key),
        adapter,
    )
    assert queue_key in engine.capacity().models | {""}


@pytest.mark.parametrize(
    ("fleet", "model", "having"),
    [
        ([llama("a"), llama("b")], "a", [0]),
        ([llama("a"), llama("b")], "unlisted", []),
        ([llama("a"), llama("a")], "unlisted", [0, 1]),
        ([llama("A.gguf"), ollama("b")], "A.gguf", [0]),
        ([llama("a"), ollama("b")], "b", [1]),
        ([llama("a"), llama("a"), ollama("a")], "a", [0, 1, 2]),
        ([captured_vllm(), llama("z")], "tuned", [0]),
        ([captured_vllm(), ollama("b")], "tuned", [0]),
    ],
)
async def test_a_fleets_queue_names_the_backends_that_have_the_model(fleet, model, having):
    engines = [await engine_for(pages) for pages in fleet]
    wanted = queue_key_among(engines, work_for(model)).model
    capacities = [engine.capacity() for engine in engines]
    assert [at for at, each in enumerate(capacities) if wanted in each.models | each.installed] == having


async def test_one_model_is_one_queue_whatever_clients_call_it():
    engines = [await engine_for(llama("a"))]
    assert {queue_key_among(engines, work_for(name)) for name in ("a", "gpt-4", "")} == {QueueKey("a")}


def tokenising(context_tokens=1000, heeds_continuation=True):
    """A vLLM with a token to each character."""

    def tokenize(request):
        body = json.loads(request.content)
        text = body.get("prompt") or "".join(f"<{m['role']}>{m['content']}</>" for m in body["messages"])
        if heeds_continuation and body.get("continue_final_message"):
            text = text.removesuffix("</>")
        if "messages" in body and body.get("add_generation_prompt", True):
            text += "<assistant>"
        counted = {"tokens": list(text.encode()), "count": len(text), "max_model_len": context_tokens}
        return httpx.Response(200, json=counted)

    def detokenize(request):
        return httpx.Response(200, json={"prompt": bytes(json.loads(request.content)["tokens"]).decode()})

    return captured_vllm() | {"/tokenize": tokenize, "/detokenize": detokenize}


def captured_refusal(request):
    return httpx.Response(404, text=(CAPTURES / "error.json").read_text())


def captured_answer_cut_short():
    continuation = ChatContinuation()
    continuation.delivered(b"".join((CAPTURES / "chat.sse").read_bytes().splitlines(keepends=True)[:10]))
    assert continuation.at_cut_point()
    return continuation


@pytest.mark.parametrize(
    ("pages", "fields", "unpausable"),
    [
        (tokenising(), {}, None),
        (tokenising(context_tokens=100), {}, Unpausable.CONTEXT),
        (tokenising(heeds_continuation=False), {}, Unpausable.TEMPLATE),
        (tokenising() | {"/tokenize": captured_refusal}, {}, Unpausable.API),
    ],
)
async def test_vllm_resumes_only_what_it_is_proved_to(pages, fields, unpausable):
    body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    continuation = captured_answer_cut_short()
    found = await find_resumption(
        await engine_for(pages), Call(CHAT_PATH, body), continuation, continuation.words
    )
    assert (found if isinstance(found, Unpausable) else None) is unpausable


async def test_what_vllm_is_sent_to_resume():
    body = {"messages": [{"role": "user", "content": "Hi"}], "min_tokens": 9}
    engine = await engine_for(captured_vllm())
    continuation = captured_answer_cut_short()
    assert engine.continuation(Call(CHAT_PATH, continuation.resumed(body, continuation.words)), 4) == {
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Once upon a time"}],
        "min_tokens": 5,
        "add_generation_prompt": False,
        "continue_final_message": True,
    }


@pytest.mark.parametrize(("root", "unpausable"), [("Salesforce/xLAM-2-8b", "api"), ("Qwen/Qwen3-8B", None)])
async def test_vllm_does_not_resume_a_model_whose_parser_could_lose_text(root, unpausable):
    engine = await engine_for({"/v1/models": {"data": [{"id": "chat", "owned_by": "vllm", "root": root}]}})
    await engine.refresh()
    assert engine.why_not_resumed("/v1/chat/completions", {}) == unpausable
