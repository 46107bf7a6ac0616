import asyncio
from contextlib import asynccontextmanager

import pytest

from policies.simulation.slot_engine import EngineSpec
from predictor import Prompt, Turn
from sidecar.tools.bench.endpoint import Endpoint, EndpointError
from sidecar.tools.bench.replay import replay, warm_up
from sidecar.tools.bench.workload import Request, bundled_bodies, plan
from sidecar.tools.demo.answers import answer
from sidecar.tools.demo.server import SimulatedServer
from testbed.servers import LlamaServer, Ollama
from tests.support.backend import ScriptedBackend

FAST = EngineSpec(prefill_tokens_per_s=1e6, decode_tokens_per_s=1e5)
HELLO = [Request(0, {"prompt": "Hello"})]
OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
TOKEN = 'data: {"choices": [{"delta": {"content": "a\u2028b"}}]}\n\n'.encode()
FINISH = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'


@asynccontextmanager
async def scripted(reply, hold_for=1):
    """Gives every request `reply`, once `hold_for` have come. Yields its URL and what it received."""
    received, all_in = [], asyncio.Event()

    async def answer(call):
        received.append(call)
        if len(received) == hold_for:
            all_in.set()
        await all_in.wait()
        call.raw(reply)
        call.die()

    async with ScriptedBackend() as backend:
        backend.handler = answer
        yield backend.url, received


@pytest.mark.parametrize(("api", "suffix"), [("openai", ""), ("openai", "/v1/"), ("ollama", "/api/chat")])
async def test_it_finds_a_chat_model_and_counts_each_answer(api, suffix):
    workload = plan(bundled_bodies(), 10, max_tokens=50)
    expected = [
        answer(Prompt([Turn("user", request.body["prompt"])], token_limit=50)) for request in workload
    ]
    ended = []
    async with SimulatedServer(
        EngineSpec(decode_tokens_per_s=1e5, slots_per_model=True), ["x-embed", "chat"]
    ) as server:
        rows = await replay(Endpoint(server.url + suffix, api=api), workload, ended.append)
    assert server.engine.model.resident_models == ["chat:latest"]
    assert [(row.prompt_tokens, row.output_tokens, row.error) for row in rows] == [
        (each.prompt_tokens, len(each.tokens), None) for each in expected
    ]
    assert all(0 < row.ttft_s <= row.latency_s for row in rows)
    assert sorted(ended, key=lambda row: row.request) == rows


async def test_a_burst_is_all_in_flight_at_once_and_arrives_in_order():
    workload = [Request(0, {"prompt": str(number)}) for number in range(150)]  # httpx's pool holds 100
    async with scripted(OK + TOKEN + FINISH, hold_for=150) as (url, received):
        rows = await replay(Endpoint(url, "m", timeout_s=60), workload)
    assert [int(call.json["messages"][0]["content"]) for call in received] == list(range(150))
    assert {row.error for row in rows} == {None}


async def test_a_later_request_is_sent_at_its_time_while_earlier_ones_wait():
    async with scripted(OK + TOKEN + FINISH, hold_for=2) as (url, _):
        first, second = await replay(Endpoint(url, "m"), [*HELLO, Request(0.2, {"prompt": "Hello"})])
    assert first.ttft_s >= 0.19
    assert (second.arrival_s, second.error) == (0.2, None)


async def test_without_usage_it_counts_chunks_and_a_role_is_no_token():
    role = b': ping\n\ndata: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\r\n\r\n'
    async with scripted(OK + role + TOKEN * 3 + FINISH) as (url, received):
        (row,) = await replay(Endpoint(url, "m", headers={"x-headway-class": "batch"}), HELLO)
    assert (row.prompt_tokens, row.output_tokens, row.error) == (None, 3, None)
    assert received[0].header("x-headway-class") == "batch"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (OK + TOKEN, "the stream ended before the answer did"),
        (
            OK + TOKEN + b'data: {"error": {"message": "out of memory"}}\n\n',
            "error in the stream: out of memory",
        ),
        (OK + b"data: [1]\n\n", "the answer is not an openai stream"),
        (b'HTTP/1.1 429 No\r\n\r\n{"error": "full\\n\\u001b[2Jup"}', "HTTP 429: full [2Jup"),
        (b"HTTP/1.1 502 Bad Gateway\r\n\r\n", "HTTP 502: Bad Gateway"),
        (b"", "connection lost: Server disconnected without sending a response."),
    ],
)
async def test_a_failure_is_a_row_that_says_why(reply, error):
    async with scripted(reply) as (url, _):
        (row,) = await replay(Endpoint(url, "m"), HELLO)
    assert row.error == error


async def test_silence_times_out():
    async with scripted(b"", hold_for=2) as (url, _):
        (row,) = await replay(Endpoint(url, "m", timeout_s=0.1), HELLO)
    assert row.error == "timed out"


async def test_warming_up_reports_a_wrong_model():
    async with SimulatedServer(FAST) as server:
        with pytest.raises(EndpointError, match="HTTP 404: model 'nope' not found"):
            await warm_up(Endpoint(server.url, "nope"), HELLO)


@pytest.mark.parametrize(("start", "apis"), [(Ollama, ["openai", "ollama"]), (LlamaServer, ["openai"])])
async def test_it_reads_real_servers(real_servers, start, apis):
    workload = [Request(0, {"prompt": "Write an essay on rivers.", "max_tokens": 6, "temperature": 0})]
    with start() as server:
        for api in apis:
            (row,) = await replay(Endpoint(server.url, api=api), workload)
            assert (row.error, row.output_tokens) == (None, 6)
            assert row.prompt_tokens > 6 and row.ttft_s < row.latency_s
