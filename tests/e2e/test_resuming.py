"""Thinking, text and tool calls are cut and resumed through the engines' own parsers, in every API."""

import asyncio
import contextlib
import functools
import json
from dataclasses import replace

import httpx
import pytest

from sidecar.engines import ollama as engines
from sidecar.engines.base import Call
from sidecar.engines.resumption import Resumption, find_resumption
from sidecar.protocols.continuations.ollama import GenerateContinuation
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.unpausable import Unpausable
from sidecar.proxy import resuming
from sidecar.tools.doctor.pausing import examine_pausing
from testbed import scripted_model as script
from testbed import sdks
from testbed.servers import LlamaServer, Ollama
from tests.support.gate import Gate
from tests.support.proxy import chat, eventually, running_proxy

IN_THINKING, IN_TEXT, AFTER_TEXT, IN_CALL = b" t004", b" a004", b" a011", b" c004"
LONG = "900000 words, please.\n"
CLOSED = script.GO_TEMPLATE.replace('(and $last (eq .Role "assistant"))', "false")
OTHER_PARSERS = {
    "qwen3-thinking": "PARSER qwen3-thinking",  # it takes what follows a prefill for thinking
    "qwen3-vl-thinking": "RENDERER qwen3-vl-thinking\nPARSER qwen3-vl-thinking",  # it knows its place
    "glm": "RENDERER glm-4.7\nPARSER glm-4.7",  # these renderers close the turn
    "gemma4": "RENDERER gemma4\nPARSER gemma4",
}
bare_responses = functools.partial(sdks.responses, helper=False)


@pytest.fixture(scope="module")
def real_ollama(real_servers):
    with Ollama() as server:
        server.create_scripted()
        server.create("closed", f'FROM scripted\nTEMPLATE """{CLOSED}"""')
        # This parser wants its calls in XML, so the answer stops before the script's.
        modelfile = "FROM scripted\nRENDERER qwen3.5\nPARSER qwen3.5\nPARAMETER stop <tool_call>"
        server.create("built-in", modelfile)
        server.create("primed", "FROM closed\nMESSAGE user Hello\nMESSAGE assistant Hello to you")
        for name, lines in OTHER_PARSERS.items():
            server.create(name, f"FROM scripted\n{lines}\nPARAMETER stop <tool_call>")
        yield server


@pytest.fixture(scope="module")
def real_llama(real_servers):
    with LlamaServer(model="scripted") as server:
        yield server


@pytest.fixture(autouse=True)
def patience_for_a_busy_machine(monkeypatch):
    """A count that timed out would fall back on frames, and the usage would differ."""
    monkeypatch.setattr(resuming, "PATIENCE_S", 60.0)


@contextlib.asynccontextmanager
async def proxy_before(server):
    async with Gate(server.url) as gate:
        entry = {"url": gate.url, "kind": "ollama" if isinstance(server, Ollama) else "llama.cpp"}
        async with running_proxy(backends=[entry]) as proxy:
            yield gate, proxy


async def paused_at(stops, server, answering, model):
    """What `answering` gets, given the proxy's URL, when an urgent request comes at each of the stops."""
    async with proxy_before(server) as (gate, proxy):
        gate.stops = list(stops)
        answer = asyncio.create_task(answering(proxy.headway.url))
        for _ in stops:
            await asyncio.wait_for(gate.stalled.get(), 60)
            urgent = chat("1", max_tokens=1) | {"model": model}
            (await proxy.post(urgent, headers={"X-Headway-Class": "interactive"})).raise_for_status()
        result = await answer
        await eventually(lambda: len(proxy.records) > len(stops))
        assert max(record.pauses for record in proxy.records) == len(stops)
        return result


async def compared(server, api, stops, model="scripted", **fields):
    """The paused answer, once it has been found to equal the engine's own."""
    ask = sdks.Ask(server.url, model, LONG, 3000, **fields)
    # Before a call, Ollama's own Responses stream never finishes its text, and the SDK's helper refuses it.
    direct = await (sdks.chat if api is sdks.responses and ask.tool else api)(ask)
    paused = await paused_at(stops, server, lambda url: api(replace(ask, url=url)), model)
    assert paused == direct
    return paused


def assert_is_the_script(answer):
    assert (answer.thinking.strip(), answer.text.strip()) == (script.THINKING, script.TEXT)
    assert answer.calls == [("write", {"text": script.ARGUMENT})]


@pytest.mark.parametrize(
    "api", [sdks.chat, sdks.messages, bare_responses], ids=["chat", "messages", "responses"]
)
async def test_llama_server_is_cut_in_its_thinking_its_text_and_its_call(real_llama, api):
    assert_is_the_script(await compared(real_llama, api, [IN_THINKING, IN_TEXT, IN_CALL], tool=script.TOOL))


@pytest.mark.parametrize("api", [sdks.ollama_chat, sdks.chat, sdks.messages, sdks.responses])
async def test_ollama_is_cut_in_its_thinking_its_text_and_its_call(real_ollama, api):
    assert_is_the_script(
        await compared(real_ollama, api, [IN_THINKING, IN_TEXT, AFTER_TEXT], tool=script.TOOL)
    )


@pytest.mark.parametrize("api", [sdks.ollama_chat, sdks.ollama_generate, sdks.messages, sdks.responses])
async def test_one_of_ollamas_built_in_parsers_is_cut_in_thinking_and_in_text(real_ollama, api):
    answer = await compared(real_ollama, api, [IN_THINKING, IN_TEXT], "built-in")
    assert answer.thinking.endswith("t011") and answer.text.startswith(script.TEXT)


@pytest.mark.parametrize("api", [sdks.ollama_chat, sdks.chat, sdks.ollama_generate])
async def test_a_template_that_closes_the_turn_is_resumed_as_a_raw_prompt(real_ollama, api):
    answer = await compared(real_ollama, api, [IN_THINKING, IN_TEXT], "closed")
    assert answer.thinking == script.THINKING and answer.text.startswith(script.TEXT)


@pytest.mark.parametrize("model", ["qwen3-thinking", "qwen3-vl-thinking", "primed"])
async def test_other_parsers_and_renderers_are_cut_in_thinking_and_in_text(real_ollama, model):
    answer = await compared(real_ollama, sdks.ollama_chat, [IN_THINKING, IN_TEXT], model)
    assert answer.thinking.endswith("t011") and answer.text.startswith(script.TEXT)


async def test_a_renderer_that_closes_the_turn_is_resumed_as_a_prompt(real_ollama):
    """It writes no line break after the opening tag, as the script does, so the counts are not compared."""
    ask = sdks.Ask(real_ollama.url, "glm", LONG, 3000)
    answer = await paused_at(
        [IN_THINKING, IN_TEXT], real_ollama, lambda url: sdks.ollama_chat(replace(ask, url=url)), "glm"
    )
    assert (answer.thinking.strip(), answer.text) == (script.THINKING, script.TEXT)


@pytest.mark.parametrize("model", ["built-in", "gemma4"])
async def test_a_renderer_that_keeps_no_prefill_with_thinking_off_is_resumed_as_a_prompt(real_ollama, model):
    answer = await compared(real_ollama, sdks.chat, [IN_TEXT], model, sampling={"reasoning_effort": "none"})
    assert script.TEXT in answer.text


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_completions_are_resumed_on_ollama_through_the_models_template(real_ollama):
    """SmolLM2 itself, since this route hides the script's thinking. Rounding may change its later words."""
    ask = sdks.Ask(real_ollama.url, "smol", f"{LONG}Tell a story.", 48, sampling={"temperature": 0})
    direct = await sdks.completions(ask)
    paused = await paused_at(
        [b'"text":" '], real_ollama, lambda url: sdks.completions(replace(ask, url=url)), "smol"
    )
    assert paused.text[:16] == direct.text[:16]
    assert paused.prompt_tokens == direct.prompt_tokens


@pytest.mark.parametrize(
    ("model", "context_tokens", "found"),
    [
        ("scripted", 1024, "can be paused while"),
        ("built-in", 1280, "can be paused while"),
        ("closed", 1536, "can be paused only in requests without tools"),
        ("glm", 1792, "can be paused only in requests without tools"),
        ("gemma4", 2048, "is not paused once it thinks"),
    ],
)
async def test_doctor_says_what_can_be_paused_of_a_thinking_model(real_ollama, model, context_tokens, found):
    # These models share their weights, so only another context size puts this one's name in /api/ps.
    load = {"model": model, "options": {"num_ctx": context_tokens}}
    await last_event_of(real_ollama.url, "/api/generate", load)
    async with proxy_before(real_ollama) as (_, proxy):
        (finding,) = await examine_pausing(proxy.headway.fleet.backends["backend-1"])
    assert found in finding.found


async def last_event_of(url, path, body):
    async with httpx.AsyncClient(timeout=60, trust_env=False, verify=False) as http:
        return json.loads((await http.post(url + path, json=body)).text.splitlines()[-1])


@pytest.mark.parametrize(
    ("path", "fields", "has_context"),
    [
        ("/api/generate", {"prompt": LONG}, True),
        ("/api/generate", {"prompt": LONG, "context": [504, 505], "system": "Be long."}, True),
        ("/api/generate", {"prompt": LONG, "raw": True, "think": False}, False),
        ("/api/chat", {"messages": [{"role": "user", "content": LONG}]}, False),
    ],
    ids=["generate", "with a context", "raw", "chat"],
)
async def test_a_paused_answer_ends_with_the_context_of_an_unbroken_one(
    real_ollama, path, fields, has_context
):
    ending = functools.partial(last_event_of, path=path, body=fields | {"model": "closed"})
    paused = await paused_at([IN_THINKING, IN_TEXT], real_ollama, ending, "closed")
    assert paused.get("context") == (await ending(real_ollama.url)).get("context")
    assert ("context" in paused) is has_context


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(("answer_tokens", "fits"), [(10, True), (150, False)])
async def test_a_prompt_that_ollama_would_cut_short_is_not_resumed(real_ollama, raw, answer_tokens, fits):
    body = {"model": "smol", "prompt": "Hello", "raw": raw, "options": {"num_ctx": 256}}
    original, words = Call("/api/generate", body), Words(text=" so" * answer_tokens)
    async with httpx.AsyncClient(base_url=real_ollama.url, timeout=60, trust_env=False, verify=False) as http:
        (await http.post("/api/generate", json=body | {"prompt": ""})).raise_for_status()  # loads it
        found = await find_resumption(engines.Ollama(http, 1), original, GenerateContinuation(), words)
    assert isinstance(found, Resumption) if fits else found is Unpausable.CONTEXT


@pytest.mark.parametrize("api", [sdks.completions, sdks.llama_completion])
async def test_a_plain_prompt_is_resumed_on_llama_server(real_llama, api):
    assert script.TEXT in (await compared(real_llama, api, [IN_THINKING, IN_CALL])).text


async def test_a_stop_string_after_the_cut_still_stops_it(real_llama):
    answer = await compared(real_llama, sdks.chat, [IN_TEXT], sampling={"stop": ["a005 a006"]})
    assert answer.text.endswith("a004 ")


def shape_of(value):
    """With all that differs between two runs of one request blanked."""
    if isinstance(value, list):
        return [*map(shape_of, value)]
    if not isinstance(value, dict):
        return value
    varies = ("id", "call_id", "created", "created_at", "completed_at", "timings", "input_tokens")
    return {
        key: type(each) if key in varies or "duration" in key or "cache" in key else shape_of(each)
        for key, each in value.items()
    }


TURNS = {"messages": [{"role": "user", "content": LONG}], "max_tokens": 3000}
UNSTREAMED = {
    "/api/chat": TURNS | {"tools": [{"type": "function", "function": script.TOOL}]},
    "/api/generate": {"prompt": LONG},
    "/v1/chat/completions": TURNS | {"tools": [{"type": "function", "function": script.TOOL}]},
    "/v1/messages": TURNS | {"tools": [{"name": "write", "input_schema": script.TOOL["parameters"]}]},
    "/v1/responses": {"input": LONG, "tools": [{"type": "function", **script.TOOL}]},
    "/v1/completions": {"prompt": LONG, "max_tokens": 3000},
    "/completion": {"prompt": LONG, "n_predict": 3000},
}


async def unstreamed_reply(url, path, **fields):
    async with httpx.AsyncClient(timeout=60, trust_env=False, verify=False) as http:
        body = UNSTREAMED[path] | {"model": "scripted", "stream": False} | fields
        reply = await http.post(url + path, json=body)
    return reply.status_code, reply.headers["content-type"], shape_of(reply.json())


@pytest.mark.parametrize("stops", [[], [IN_TEXT]], ids=["whole", "paused"])
@pytest.mark.parametrize(
    ("engine", "path"),
    [
        *(("real_ollama", path) for path in list(UNSTREAMED)[:5]),
        *(("real_llama", path) for path in list(UNSTREAMED)[2:]),
    ],
)
async def test_an_unstreamed_reply_is_the_engines_own_field_for_field(request, engine, path, stops):
    server, reply_of = request.getfixturevalue(engine), functools.partial(unstreamed_reply, path=path)
    assert await paused_at(stops, server, reply_of, "scripted") == await reply_of(server.url)


async def test_so_is_one_that_goes_on_from_the_clients_own_words(real_llama):
    turns = [*TURNS["messages"], {"role": "assistant", "content": "So,"}]
    reply_of = functools.partial(unstreamed_reply, path="/v1/chat/completions", messages=turns)
    async with running_proxy(backends=[{"url": real_llama.url, "kind": "llama.cpp"}]) as proxy:
        assert await reply_of(proxy.headway.url) == await reply_of(real_llama.url)


async def test_so_is_a_response_that_runs_out_of_tokens_in_its_thinking(real_ollama):
    reply_of = functools.partial(unstreamed_reply, path="/v1/responses", max_output_tokens=10)
    assert await paused_at([], real_ollama, reply_of, "scripted") == await reply_of(real_ollama.url)
