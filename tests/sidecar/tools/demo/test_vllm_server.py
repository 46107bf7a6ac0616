import asyncio
import contextlib
import sys
from dataclasses import replace

import httpx
import openai
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from policies.simulation.batching_engine import BatchingSpec
from sidecar.demo import main
from sidecar.tools.demo.server import MODEL, SimulatedServer
from tests.support.proxy import eventually

FAST = BatchingSpec(kv_tokens=4096).scaled(1000)
STALLED = replace(FAST, step_s=60)
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Explain how tides work."}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
ADAPTER = {"lora_name": "legal", "lora_path": "/adapters/legal"}


@contextlib.asynccontextmanager
async def serving(spec):
    async with SimulatedServer(spec) as server, httpx.AsyncClient(base_url=server.url) as http:
        yield server, http


@pytest.fixture
async def http():
    async with serving(FAST) as (_, http):
        yield http


async def post(http, path, **body):
    return (await http.post(path, json=body)).raise_for_status().json()


def streaming(http, headers=None, **body):
    return http.stream("POST", CHAT, json={"messages": MESSAGES, "stream": True, **body}, headers=headers)


async def metrics(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {sample.name: sample for family in families for sample in family.samples}


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


async def test_it_looks_like_vllm_and_not_like_ollama(http):
    assert (await http.get("/health")).status_code == 200
    assert "version" in (await http.get("/version")).json()
    assert (await http.get("/api/version")).status_code == 404
    [model] = (await http.get("/v1/models")).json()["data"]
    assert (model["id"], model["owned_by"], model["max_model_len"]) == (MODEL, "vllm", 4080)
    samples = await metrics(http)
    assert samples["vllm:num_preemptions_total"].labels == {"engine": "0", "model_name": MODEL}
    assert {"block_size": "16", "num_gpu_blocks": "256"}.items() < samples["vllm:cache_config_info"][
        1
    ].items()


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_the_openai_client_reads_its_replies(http):
    async with openai.AsyncOpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as client:
        request = {"model": MODEL, "messages": MESSAGES, "max_tokens": 5}
        whole = await client.chat.completions.create(**request)
        options = {"include_usage": True, "continuous_usage_stats": True}
        stream = await client.chat.completions.create(**request, stream=True, stream_options=options)
        *chunks, last = [chunk async for chunk in stream]
        completion = await client.completions.create(model=MODEL, prompt="Explain how tides work.")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", *[None] * 6]
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3, 4, 5, 5]
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage) == ("length", [], whole.usage)
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (4, 16)
    assert (await metrics(http))["vllm:generation_tokens_total"].value == 26


async def test_an_answer_goes_on_only_with_continue_final_message(http):
    whole = await post(http, CHAT, messages=MESSAGES)
    start = text_of(await post(http, CHAT, messages=MESSAGES, max_tokens=7))
    messages = [*MESSAGES, {"role": "assistant", "content": start}]
    rest = await post(http, CHAT, messages=messages, **CONTINUE)
    assert start + text_of(rest) == text_of(whole)
    assert rest["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert text_of(await post(http, CHAT, messages=messages))[0].isupper()


@pytest.mark.parametrize(
    ("body", "rendered"),
    [
        ({"prompt": " Über  incomprehensibilities\n"}, " Über  incomprehensibilities\n"),
        ({"messages": [{"role": "assistant", "content": "A b"}]}, "<assistant>A b<end><assistant>"),
        ({"messages": [{"role": "assistant", "content": "A b"}], **CONTINUE}, "<assistant>A b"),
    ],
)
async def test_detokenize_undoes_tokenize(http, body, rendered):
    tokens = (await post(http, "/tokenize", **body))["tokens"]
    assert await post(http, "/detokenize", tokens=tokens) == {"prompt": rendered}


async def test_only_a_shared_start_hits_the_cache(http):
    shared = " word" * 40
    for prompt in (f"One{shared} first", f"Two{shared} first", f"One{shared} second"):
        await post(http, "/v1/completions", prompt=prompt)
    samples = await metrics(http)
    assert samples["vllm:prefix_cache_queries_total"].value == 3 * 42
    assert samples["vllm:prefix_cache_hits_total"].value == 32


async def test_an_adapter_is_served_while_it_is_loaded(http):
    assert (await http.post("/v1/load_lora_adapter", json=ADAPTER)).status_code == 200
    assert (await http.post("/v1/load_lora_adapter", json=ADAPTER)).status_code == 400
    _, listed = (await http.get("/v1/models")).json()["data"]
    assert (listed["id"], listed["root"], listed["parent"]) == ("legal", "/adapters/legal", MODEL)
    assert (await post(http, CHAT, model="legal", messages=MESSAGES))["model"] == "legal"
    assert (await http.post("/v1/unload_lora_adapter", json=ADAPTER)).status_code == 200
    assert (await http.post(CHAT, json={"model": "legal", "messages": MESSAGES})).status_code == 404


async def test_metrics_follow_the_jobs_and_a_client_that_leaves_cancels():
    async with serving(STALLED) as (server, http):
        await http.post("/v1/load_lora_adapter", json=ADAPTER)
        async with streaming(http, model="legal"):
            async with streaming(http):
                samples = await metrics(http)
            await eventually(lambda: len(server.engine.jobs) == 1)
            assert (await metrics(http))["vllm:num_requests_waiting"].value == 0
    assert samples["vllm:num_requests_running"].value == samples["vllm:num_requests_waiting"].value == 1
    assert samples["vllm:kv_cache_usage_perc"].value == 16 / 4096
    assert samples["vllm:lora_requests_info"].labels["running_lora_adapters"] == "legal"


@pytest.mark.parametrize(("header", "priority"), [(None, 3), ("-1", -1), ("high", 3)])
async def test_the_priority_header_overrides_the_body(header, priority):
    headers = header and {"x-vllm-priority": header}
    async with serving(STALLED) as (server, http), streaming(http, headers, priority=3):
        assert [job.priority for job in server.engine.jobs] == [priority]


@pytest.mark.parametrize(("header", "status"), [(-(2**31), 200), (-(2**31) - 1, 400), (2**31, 400)])
async def test_the_priority_header_must_fit_int32(header, status):
    async with serving(BatchingSpec().scaled(10)) as (_, http):
        body = {"messages": MESSAGES, "max_tokens": 1}
        response = await http.post(CHAT, json=body, headers={"X-Vllm-Priority": str(header)})
    assert response.status_code == status


async def test_preempted_answers_arrive_whole():
    async with serving(BatchingSpec(kv_tokens=400).scaled(10)) as (_, http):
        replies = await asyncio.gather(*(post(http, CHAT, messages=MESSAGES) for _ in range(4)))
        samples = await metrics(http)
    assert samples["vllm:num_preemptions_total"].value > 0
    assert samples["vllm:generation_tokens_total"].value == 4 * replies[0]["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": MESSAGES, "model": ["other"]}, 404, "other"),
        (CHAT, {"messages": MESSAGES, "max_tokens": 4080}, 400, "maximum context length is 4080"),
        (CHAT, {"messages": MESSAGES, "priority": "high"}, 400, "priority"),
        (CHAT, {"messages": MESSAGES, "priority": 2**31}, 400, "priority"),
        (CHAT, {"messages": MESSAGES, "continue_final_message": True}, 400, "add_generation_prompt"),
        (CHAT, {"messages": MESSAGES, "stream_options": {"include_usage": True}}, 400, "stream_options"),
        ("/v1/completions", {"prompt": "word " * 5000}, 400, "maximum context length"),
        ("/detokenize", {"tokens": [1]}, 400, "tokens"),
        ("/v1/load_lora_adapter", {"lora_name": "legal"}, 400, "lora_path"),
        ("/v1/unload_lora_adapter", {"lora_name": "legal"}, 404, "legal"),
    ],
)
async def test_a_bad_request_is_told_why(http, path, body, status, cause):
    response = await http.post(path, json=body)
    assert response.status_code == response.json()["error"]["code"] == status
    assert cause in response.json()["error"]["message"]


async def test_a_fleet_runs_as_a_process():
    command = (sys.executable, "-m", "sidecar.demo", "--engines", "2", "--speed", "100", "--model", "llama")
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        urls = {(await process.stdout.readline()).decode().strip() for _ in range(2)}
        async with httpx.AsyncClient() as http:
            assert [(await post(http, url + CHAT, messages=MESSAGES))["model"] for url in urls] == [
                "llama"
            ] * 2
    finally:
        process.kill()
        await process.wait()


def test_the_process_refuses_a_bad_speed():
    result = CliRunner().invoke(main, ["--speed", "0"])
    assert result.exit_code == 2
    assert "speed must be above zero" in result.output
