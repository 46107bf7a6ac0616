"""The real engines say whether a model thinks, and their real streams revise its length."""

import asyncio
import contextlib

import pytest

from testbed import scripted_model as script
from testbed.servers import LlamaServer, Ollama
from testbed.servers.installation import MODELS_DIR
from tests.support.gate import Gate
from tests.support.proxy import CHAT, chat, eventually, running_proxy
from tests.support.thinking import PREDICTOR, thinking_told

TURNS = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2000}
ASKS = {CHAT: TURNS, "/v1/messages": TURNS, "/v1/responses": {"input": "Hello"}}
# As Qwen3's does, it closes an empty block if thinking is off.
HYBRID = script.JINJA_TEMPLATE + r"{% if enable_thinking is false %}{{ '<think>\n\n</think>' }}{% endif %}"
LOOP = ["assistant\n", "Sorry,", " I cannot", " help with", " that request.", " I cannot"]


@pytest.fixture(scope="module")
def ollama(real_servers):
    with Ollama() as server:
        server.create_scripted()
        yield server


@pytest.fixture(scope="module")
def llama(real_servers):
    with LlamaServer(model="scripted") as server:
        yield server


@contextlib.asynccontextmanager
async def proxy_before(url, kind="auto", **settings):
    async with running_proxy(backends=[{"url": url, "kind": kind}], **settings) as proxy:
        await eventually(lambda: not proxy.fleet.backends["backend-1"].engine.unsurveyed_models())
        yield proxy


async def two_forecasts(proxy, path, body):
    return [thinking_told(await proxy.post({"model": "scripted"} | body, path)) for _ in range(2)]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kind, first", [("auto", True), ("openai", None)], ids=["asked", "by its answers"])
@pytest.mark.parametrize("engine", ["ollama", "llama"])
async def test_a_model_that_thinks_unasked_is_forecast_so_in_every_api(
    ollama, llama, engine, kind, first, stream
):
    native = {"/api/chat": TURNS, "/api/generate": {"prompt": "Hello"}} if engine == "ollama" else {}
    async with proxy_before(
        (ollama if engine == "ollama" else llama).url, kind, predictor=PREDICTOR
    ) as proxy:
        for path, body in (ASKS | native).items():
            assert await two_forecasts(proxy, path, body | {"stream": stream}) == [first, True], path


async def test_ollama_hides_the_thinking_of_a_completion_and_smol_has_none(ollama):
    async with proxy_before(ollama.url, predictor=PREDICTOR) as proxy:
        completion = {"prompt": "Hello", "max_tokens": 2000}
        reply = await proxy.post({"model": "scripted"} | completion, "/v1/completions")
        assert "t004" not in reply.text
        assert reply.json()["usage"]["completion_tokens"] == script.OUTPUT_TOKENS
        assert await two_forecasts(proxy, "/v1/completions", completion) == [True, True]
        assert not proxy.fleet.thinks_unasked("smol", CHAT)


@pytest.mark.parametrize("reasoning, thinks", [("auto", True), ("off", None)])
async def test_llama_servers_flag_decides_for_a_hybrid_model(real_servers, reasoning, thinks):
    with LlamaServer(model="scripted", flags=["--chat-template", HYBRID, "--reasoning", reasoning]) as server:
        async with proxy_before(server.url, predictor=PREDICTOR) as proxy:
            assert await two_forecasts(proxy, CHAT, TURNS | {"stream": True}) == [thinks, thinks]


async def test_thinking_that_is_left_in_the_text_is_seen(real_servers):
    with LlamaServer(model="scripted", flags=["--reasoning-format", "none"]) as server:
        for stream in (True, False):
            async with proxy_before(server.url, "openai", predictor=PREDICTOR) as proxy:
                assert await two_forecasts(proxy, CHAT, TURNS | {"stream": stream}) == [None, True]


async def left_after(stop, server, kind, path, body):
    """The tokens that the scheduler expects of an answer that stalls there, when somebody comes to wait."""
    async with Gate(server.url) as gate, proxy_before(gate.url, kind) as proxy:
        gate.stops = [stop]
        proxy.post({"model": "scripted", "stream": True} | body, path)
        await asyncio.wait_for(gate.stalled.get(), 60)
        job = await eventually(lambda: next(each for each in proxy.scheduler.running()))
        await eventually(lambda: job.progress.tokens)
        await proxy.enqueue(chat("900000") | {"model": "scripted"}, headers={"X-Headway-Class": "batch"})
        await asyncio.sleep(1.2)  # for a look at its latest frames
        return job.length.remaining(job.progress.tokens), job.length


@pytest.mark.parametrize("path", ASKS)
@pytest.mark.parametrize("kind", ["ollama", "llama.cpp"])
async def test_less_is_expected_once_thinking_has_ended(ollama, llama, kind, path):
    turns = [{"role": "user", "content": "9000"}]
    body = {"input": "9000"} if path == "/v1/responses" else {"messages": turns, "max_tokens": 20_000}
    server = ollama if kind == "ollama" else llama
    (thinking, _), (writing, _) = [
        await left_after(stop, server, kind, path, body) for stop in (b" t004", b" a004")
    ]
    assert thinking > 8000 > 4 * writing


async def test_a_real_loop_is_expected_to_run_to_its_limit(real_servers, tmp_path):
    script.write_scripted_model(MODELS_DIR / "smol.gguf", weights := tmp_path / "loop.gguf", [LOOP])
    with LlamaServer(flags=["--model", str(weights)]) as server:
        body = chat("10", max_tokens=300)
        _, length = await left_after(b'"finish_reason":"length"', server, "llama.cpp", CHAT, body)
    assert length.median == 300
