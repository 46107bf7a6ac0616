"""The official clients are the judges of the wire shapes."""

import asyncio
import json
import time
from types import SimpleNamespace

import anthropic
import httpx
import ollama
import openai
import pytest

from policies.simulation.slot_engine import EngineSpec
from sidecar.tools.demo import live_engine
from sidecar.tools.demo.server import MODEL, SimulatedServer
from tests.support.engine import events_in, text_in
from tests.support.proxy import eventually

FAST = EngineSpec(prefill_tokens_per_s=1e6, decode_tokens_per_s=1e5)
QUESTION = "Explain how tides work."
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture
async def url():
    async with SimulatedServer(FAST) as server:
        yield server.url


@pytest.fixture
async def http(url):
    async with httpx.AsyncClient(base_url=url) as client:
        yield client


async def chat(http, messages=MESSAGES, **options):
    body = {"model": MODEL, "messages": messages, "stream": False, "options": options}
    return (await http.post("/api/chat", json=body)).json()


@pytest.fixture
async def five_tokens(http):
    """The start of the answer to QUESTION, which every API must agree on."""
    return " ".join((await chat(http))["message"]["content"].split()[:5])


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_openai_chat_and_completions(url, five_tokens):
    limited = {"model": MODEL, "max_tokens": 5}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        whole = await client.chat.completions.create(messages=MESSAGES, **limited)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (five_tokens, "length")
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 5)

        stream = await client.chat.completions.create(messages=MESSAGES, **limited, **streamed)
        *chunks, last = [chunk async for chunk in stream]
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == five_tokens
        assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)

        assert (await client.completions.create(prompt=QUESTION, **limited)).choices[0].text == five_tokens
        stream = await client.completions.create(prompt=QUESTION, stream=True, **limited)
        assert "".join([chunk.choices[0].text async for chunk in stream]) == five_tokens


async def test_openai_responses(url, five_tokens):
    request = {"model": MODEL, "input": QUESTION, "max_output_tokens": 5}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        whole = await client.responses.create(**request)
        async with client.responses.stream(**request) as stream:
            events = [event async for event in stream]
            final = await stream.get_final_response()
    deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert whole.output_text == final.output_text == deltas == five_tokens
    assert whole.usage.output_tokens == final.usage.output_tokens == 5
    assert [event.sequence_number for event in events] == list(range(len(events)))


async def test_anthropic_messages(url, five_tokens):
    request = {"model": MODEL, "messages": MESSAGES, "max_tokens": 5}
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none") as client:
        whole = await client.messages.create(**request)
        async with client.messages.stream(**request) as stream:
            final = await stream.get_final_message()
    for message in (whole, final):
        assert message.content[0].text == five_tokens
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 5)


async def test_ollama_chat_and_generate(url, five_tokens):
    client = ollama.AsyncClient(url)
    options = {"num_predict": 5}
    chunks = [chunk async for chunk in await client.chat(MODEL, MESSAGES, options=options, stream=True)]
    assert "".join(chunk.message.content for chunk in chunks) == five_tokens
    assert [chunk.done for chunk in chunks] == [False] * 5 + [True]
    assert (chunks[-1].done_reason, chunks[-1].eval_count) == ("length", 5)
    assert chunks[-1].eval_duration == pytest.approx(4e9 / FAST.decode_tokens_per_s, rel=0.01)

    assert (await client.generate(MODEL, QUESTION, options=options)).response == five_tokens
    stream = await client.generate(MODEL, QUESTION, options=options, stream=True)
    assert "".join([chunk.response async for chunk in stream]) == five_tokens
    assert (await client.generate(MODEL)).done_reason == "load"


async def test_llama_cpp_completion(http, five_tokens):
    body = {"prompt": QUESTION, "n_predict": 5}
    whole = (await http.post("/completion", json=body)).json()
    assert (whole["content"], whole["stop_type"], whole["timings"]["predicted_n"]) == (
        five_tokens,
        "limit",
        5,
    )
    stream = await http.post("/completion", json=body | {"stream": True})
    frames = [json.loads(frame.removeprefix("data: ")) for frame in stream.text.split("\n\n") if frame]
    assert "".join(frame["content"] for frame in frames) == five_tokens
    assert [frame["tokens_predicted"] for frame in frames] == [1, 2, 3, 4, 5, 5]
    assert [frame["stop"] for frame in frames] == [False] * 5 + [True]


async def test_embeddings(url):
    native = await ollama.AsyncClient(url).embed(MODEL, ["one two", "three"])
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        other = await client.embeddings.create(model=MODEL, input="three")
    assert (native.prompt_eval_count, other.usage.prompt_tokens) == (3, 1)
    assert native.embeddings[0] != native.embeddings[1] == other.data[0].embedding


async def test_it_lists_what_it_has_and_what_is_loaded():
    spec = EngineSpec(slots_per_model=True, max_resident_models=1)
    async with SimulatedServer(spec, models=["a", "b:7b"]) as server:
        client = ollama.AsyncClient(server.url)
        assert [entry.model for entry in (await client.list()).models] == ["a:latest", "b:7b"]
        assert (await client.show("a")).capabilities == ["completion"]
        assert (await client.ps()).models == []
        for model in ("a", "b:7b"):
            await client.generate(model)
        assert [entry.model for entry in (await client.ps()).models] == ["b:7b"]


async def test_it_continues_an_open_turn(http):
    whole = await chat(http)
    start = await chat(http, num_predict=13)
    rest = await chat(http, [*MESSAGES, start["message"]])
    assert start["message"]["content"] + rest["message"]["content"] == whole["message"]["content"]
    assert rest["prompt_eval_count"] == whole["prompt_eval_count"] + 13
    assert (rest["eval_count"], rest["done_reason"]) == (whole["eval_count"] - 13, "stop")


async def test_length_follows_the_prompt(http):
    prompts = [
        "Is ice cold? Answer yes or no.",
        "Who built the Kiel Canal?",
        QUESTION,
        "Write 2000 words on tides.",
    ]
    lengths = [(await chat(http, [{"role": "user", "content": text}]))["eval_count"] for text in prompts]
    assert lengths == sorted(lengths)
    assert lengths[0] < 10 and lengths[-1] > 1000


@pytest.mark.parametrize(
    ("path", "content", "status", "error"),
    [
        ("/api/chat", '{"model": "nope"}', 404, "model 'nope' not found"),
        ("/api/generate", "[]", 400, "the body must be a JSON object"),
        ("/api/embed", '{"model": "simulated", "input": [1]}', 400, "invalid input type"),
        (
            "/v1/messages",
            '{"model": 7}',
            400,
            {"type": "invalid_request_error", "message": "model is required"},
        ),
    ],
)
async def test_bad_requests_are_refused_in_their_own_api(http, path, content, status, error):
    response = await http.post(path, content=content)
    assert (response.status_code, response.json()["error"]) == (status, error)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("stream", [True, False])
async def test_clients_that_leave_stop_their_work(stream):
    body = {"model": MODEL, "messages": MESSAGES, "stream": stream}
    async with SimulatedServer(EngineSpec(decode_tokens_per_s=0.01)) as server, httpx.AsyncClient() as http:
        calls = [asyncio.create_task(http.post(f"{server.url}/api/chat", json=body)) for _ in range(2)]
        await until(lambda: len(server.engine.jobs) == 2 and server.engine.jobs[0].prefilled_s)
        running, waiting = server.engine.jobs
        assert waiting.started_s is None
        for call in calls:
            call.cancel()
        await until(lambda: not server.engine.jobs)
        assert running.final_tokens == 1
        assert waiting.ended_s is not None


async def test_stopping_drops_open_requests_and_frees_the_port():
    async with httpx.AsyncClient() as http:
        async with SimulatedServer(EngineSpec(decode_tokens_per_s=0.01)) as server:
            call = asyncio.create_task(
                http.post(f"{server.url}/api/chat", json={"model": MODEL, "messages": MESSAGES})
            )
            await until(lambda: server.engine.jobs)
        with pytest.raises(httpx.TransportError):
            await call
        async with SimulatedServer(FAST, port=httpx.URL(server.url).port):
            assert (await http.get(f"{server.url}/api/version")).json() == {"version": "0.24.0"}


@pytest.fixture
def paused_reply(start, monkeypatch):
    """The engine's clock stops early in the answer until that is cut, so it cannot end first."""

    async def reply_to(body, path):
        async with SimulatedServer(EngineSpec(decode_tokens_per_s=1000)) as server:
            proxy, engine, clock = await start(server), server.engine, SimpleNamespace()
            monkeypatch.setattr(live_engine, "time", clock)
            now_s, clock.monotonic = time.monotonic(), lambda: now_s
            long = proxy.post(body, path)
            (answer,) = await eventually(lambda: engine.jobs)
            while engine.tokens_generated < 3:
                await asyncio.sleep(0.002)
                now_s += 0.002
            urgent = proxy.post({"model": MODEL, "prompt": "1: yes or no?"}, "/api/generate")
            await eventually(lambda: answer not in engine.jobs)
            behind_s = time.monotonic() - now_s
            clock.monotonic = lambda: time.monotonic() - behind_s
            await asyncio.gather(long, urgent)
        assert max([(await proxy.record(index)).pauses for index in (0, 1)]) == 1
        return await long

    return reply_to


async def test_an_answer_that_headway_pauses_is_the_one_given_directly(paused_reply, http):
    essay = [{"role": "user", "content": "9000: write a 200-word essay."}]
    direct = await chat(http, essay)
    events = events_in((await paused_reply({"model": MODEL, "messages": essay}, "/api/chat")).content)
    assert (text_in(events), events[-1]["eval_count"]) == (direct["message"]["content"], direct["eval_count"])


@pytest.mark.parametrize("path", ["/api/generate", "/api/chat"])
async def test_so_is_an_unstreamed_one(paused_reply, http, path):
    essay = "9000: write a 200-word essay."
    turns = {"prompt": essay} if "generate" in path else {"messages": [{"role": "user", "content": essay}]}
    body = {"model": MODEL, "stream": False} | turns
    direct = (await http.post(path, json=body)).json()
    paused = (await paused_reply(body, path)).json()
    for field in ("response", "message", "prompt_eval_count", "eval_count"):
        assert paused.get(field) == direct.get(field)


@pytest.mark.parametrize(("name", "status"), [(MODEL, 200), ("absent", 404), ("", 400)])
async def test_a_model_is_shown_by_name_as_ollamas_own_command_asks(http, name, status):
    assert (await http.post("/api/show", json={"model": "", "name": name})).status_code == status


async def test_a_body_can_set_the_length_of_its_answer(http):
    body = {"model": MODEL, "messages": MESSAGES, "stream": False, "output_tokens": 7}
    reply = (await http.post("/api/chat", json=body)).json()
    assert (reply["eval_count"], reply["done_reason"]) == (7, "stop")


async def test_an_answer_ends_without_waiting_for_the_next_tick():
    async with (
        SimulatedServer(EngineSpec(decode_tokens_per_s=100), tick_s=3600) as server,
        httpx.AsyncClient(base_url=server.url, timeout=60) as http,
    ):
        assert (await chat(http, num_predict=5))["eval_count"] == 5
