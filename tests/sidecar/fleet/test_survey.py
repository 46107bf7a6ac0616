"""What the engines declare of their models' thinking."""

import json

import httpx
import pytest

from tests.sidecar.fleet.canned import engine_for
from tests.support.proxy import CHAT

TAGS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"


async def surveyed(engine):
    await engine.refresh()
    for model in (models := engine.unsurveyed_models()):
        await engine.survey(model)
    return models


async def test_ollama_is_asked_once_for_each_model_on_its_disk_and_again_if_that_is_replaced():
    def show(request):
        return httpx.Response(200, json={"capabilities": capabilities[json.loads(request.content)["model"]]})

    models = [{"name": name, "digest": name} for name in ("a:1", "b:1", "far:1")]
    models[2]["remote_host"] = "https://cloud.invalid"
    capabilities = {"a:1": ["completion"], "b:1": ["completion", "thinking"]}
    pages = {"/api/version": {"version": "0.24.0"}, "/api/tags": {"models": models}, "/api/show": show}
    engine = await engine_for(pages | {"/api/ps": {"models": [{"name": "b:1"}]}})
    assert await surveyed(engine) == ["b:1", "a:1"]
    assert [engine.thinks_unasked(name, CHAT) for name in ("a:1", "B:1", "c")] == [False, True, False]
    models[0]["digest"], capabilities["a:1"] = "new", ["thinking"]
    assert await surveyed(engine) == ["a:1"]
    assert engine.thinks_unasked("a:1", CHAT)


@pytest.mark.parametrize(("status", "asked_again"), [(503, True), (403, False)])
async def test_ollama_is_asked_again_after_a_failure_but_not_after_a_refusal(status, asked_again):
    tags = {"models": [{"name": "a:1", "digest": "a"}]}
    pages = {"/api/version": {"version": "0.24.0"}, "/api/tags": tags, "/api/show": status}
    await surveyed(engine := await engine_for(pages))
    pages["/api/show"] = {"capabilities": ["thinking"]}
    await surveyed(engine)
    assert engine.thinks_unasked("a:1", CHAT) is asked_again


@pytest.mark.parametrize(
    "template, prompt_end, thinks",
    [
        (TAGS, "<|im_start|>assistant\n", True),
        (TAGS, "<think>\n", True),
        (TAGS, "<think>\n\n</think>\n\n", False),
        ("[THINK]{{ thought }}[/THINK]", "[/INST]", True),
        ("<|start|>assistant<|channel|>analysis", "<|start|>assistant", True),
        ("<|channel>thought", "<|channel>thought\n<channel|>", False),
        ("<|START_THINKING|>", "<|START_THINKING|><|END_THINKING|>", False),
        ("Think before you answer. {{ m['thinking'] }}", "<|im_start|>assistant\n", False),
    ],
)
async def test_llama_server_thinks_if_its_template_can_and_its_prompt_lets_it(template, prompt_end, thinks):
    props = {"total_slots": 1, "chat_template": template}
    engine = await engine_for({"/props": props, "/apply-template": {"prompt": f"Hello{prompt_end}"}})
    await surveyed(engine)
    assert engine.thinks_unasked("any", CHAT) is thinks
    assert not engine.thinks_unasked("any", "/completion")
    assert await surveyed(engine) == []


async def test_a_sleeping_llama_server_is_judged_by_its_template_and_not_woken():
    engine = await engine_for({"/props": {"total_slots": 1, "chat_template": TAGS, "is_sleeping": True}})
    assert await surveyed(engine) == []
    assert engine.thinks_unasked("any", CHAT)


async def test_a_router_is_asked_only_about_the_models_that_it_has_loaded():
    def props(request):
        own = {"total_slots": 1, "chat_template": TAGS if request.url.params.get("model") == "a" else ""}
        return httpx.Response(200, json=own if request.url.params else own | {"role": "router"})

    states = {"a": "loaded", "b": "loaded", "c": "unloaded"}
    listing = {"data": [{"id": name, "status": {"value": state}} for name, state in states.items()]}
    engine = await engine_for({"/props": props, "/v1/models": listing, "/apply-template": {"prompt": "Hi"}})
    assert await surveyed(engine) == ["a"]
    assert [engine.thinks_unasked(name, CHAT) for name in states] == [True, False, False]
