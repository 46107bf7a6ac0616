"""A request moves to another backend while its client has been given nothing."""

import asyncio
import contextlib

import pytest

from policies import events
from policies.job import Outcome
from sidecar.proxy.retry import RetryBudget
from tests.support.backend import ScriptedBackend
from tests.support.proxy import CHAT, chat, eventually, wire

RESPONSES = "/v1/responses"
ANSWER = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\ndata: [DONE]\n\n'
FAULTS = {
    "hangs up": ("broken", lambda call: call.die()),
    "hangs": ("timeout", lambda call: None),
    "503": ("rejected", lambda call: call.reply(b"busy", 503)),
    "429": ("rejected", lambda call: call.reply(b"busy", 429)),
    "no frame": ("broken", lambda call: (call.start(), call.send(ANSWER[:9]), call.die())),
    "empty stream": ("broken", lambda call: (call.start(), call.end())),
    "error frame": (
        "rejected",
        lambda call: (call.start(), call.send(b'data: {"error":{}}\n\n'), call.end()),
    ),
    "no body": ("broken", lambda call: (call.start("application/json"), call.die())),
}


@pytest.fixture
async def trio():
    """Three backends whose calls arrive in one queue."""
    async with contextlib.AsyncExitStack() as stack:
        backends = [await stack.enter_async_context(ScriptedBackend()) for _ in range(3)]
        for each in backends:
            each.calls = backends[0].calls
        yield backends


def name_of(call, backends):
    (number,) = (n for n, each in enumerate(backends, 1) if call.header("host").endswith(f":{each.port}"))
    return f"backend-{number}"


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_before_the_first_byte_is_hidden(start, trio, fault):
    kind, act = FAULTS[fault]
    proxy = await start(*trio[:2], timeouts={"response_s": 0.3 if fault == "hangs" else 20})
    pending = proxy.post(chat(stream=True, seed=1))
    act(first := await trio[0].next_call())
    second = await trio[0].next_call()
    second.start()
    second.send(ANSWER)
    second.end()

    response, record = await pending, await proxy.record()
    assert (response.status_code, response.content, second.body) == (200, ANSWER, first.body)
    assert response.headers["x-headway-backend"] == name_of(second, trio) != name_of(first, trio)
    assert (record.outcome, record.retries, record.met_targets) == (Outcome.COMPLETED, (kind,), True)
    metrics = (await proxy.admin("/metrics")).text
    assert f'headway_retries_total{{kind="{kind}"}} 1.0' in metrics
    assert 'headway_goodput_requests_total{class="standard"} 1.0' in metrics


@pytest.mark.parametrize(
    ("retries", "tries"), [({"max_retries": 9}, 3), ({"max_retries": 1}, 2), ({"budget": 0}, 1)]
)
async def test_the_last_backends_own_error_is_passed_on(start, trio, retries, tries):
    proxy, tried = await start(*trio, retries=retries), set()
    pending = proxy.post()
    for number in range(tries):
        tried.add(name_of(call := await trio[0].next_call(), trio))
        call.reply(b"busy %d" % number, 503, "Retry-After: 7\r\n")
    response = await pending
    assert (response.status_code, response.text) == (503, f"busy {tries - 1}")
    assert (response.headers["retry-after"], len(tried)) == ("7", tries)
    assert not (await proxy.record()).met_targets


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [(CHAT, chat(), 400), ("/unknown", chat(), 503), (RESPONSES, {"tools": [{}]}, 503)],
)
async def test_a_clients_mistake_or_a_request_with_side_effects_is_not_repeated(
    start, trio, path, body, status
):
    proxy = await start(*trio)
    pending = proxy.post(body, path)
    (await trio[0].next_call()).reply({}, status)
    assert ((await pending).status_code, (await proxy.record()).retries) == (status, ())


async def test_a_backend_without_the_model_is_not_tried(start, trio):
    for backend, model in zip(trio, "mxy", strict=True):
        backend.probes["/v1/models"] = {"data": [{"id": model}]}
    pending = (await start(*trio)).post()
    (await trio[0].next_call()).reply({}, 503)
    assert (await pending).status_code == 503


@pytest.mark.parametrize("kind", ["vllm", "ollama"])
async def test_another_model_never_answers_for_one_whose_backend_is_down(start, serve, kind):
    async def answer_any_name(call):
        call.reply()

    holder, other = await serve(kind), await serve("llama.cpp")
    holder.probes["/api/tags"] = {"models": [{"name": "m"}]}
    other.probes["/v1/models"], other.handler = {"data": [{"id": "x"}]}, answer_any_name
    proxy = await start(holder, other)
    await holder.stop()
    for _ in range(2):
        response = await proxy.post()
        assert (response.status_code, response.headers["x-headway-backend"]) == (502, "backend-1")


@pytest.mark.parametrize(("path", "model"), [("/api/chat", "m"), ("/api/chat", "new"), (CHAT, "big:cloud")])
async def test_what_only_ollama_understands_goes_to_no_other_engine(start, serve, path, model):
    vllm, ollama = await serve("vllm"), await serve("ollama")
    vllm.calls, ollama.probes["/api/tags"] = ollama.calls, {"models": [{"name": "m"}]}
    proxy = await start(vllm, ollama, routing="round-robin")
    for _ in range(2):
        pending = proxy.post(chat(model=model), path)
        (await ollama.next_call()).reply({}, 404)
        assert (await pending).headers["x-headway-backend"] == "backend-2"


async def test_a_request_that_was_never_sent_needs_no_budget(start, trio):
    proxy = await start(*trio[:2], retries={"budget": 0})
    await trio[0].stop()
    pending = proxy.post(path="/unknown")
    (await trio[0].next_call()).reply()
    assert ((await pending).status_code, (await proxy.record()).retries) == (200, ("unreachable",))


async def test_everything_on_a_backend_that_dies_moves(start, trio):
    proxy = await start(*trio[:2], slots=40)
    pending = [proxy.post() for _ in range(80)]
    await eventually(lambda: trio[0].calls.qsize() == 80)

    async def answer(call):
        call.reply()

    trio[1].handler = answer
    await trio[0].stop()
    while not trio[0].calls.empty():
        trio[0].calls.get_nowait().reply()
    assert {each.status_code for each in await asyncio.gather(*pending)} == {200}
    assert sum(len(record.retries) for record in proxy.records) == 40


def test_a_fleet_that_refuses_everything_gets_only_the_budgeted_share_again():
    budget, granted = RetryBudget(), 0
    for tick in range(10_000):
        budget.note_request(tick / 100)
        granted += budget.spend(0.2, "a", 1, tick / 100)
    assert 2000 <= granted <= 2150


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_follow_up_goes_where_its_response_is_kept_and_nowhere_else(start, trio, streamed):
    proxy = await start(*trio, routing="round-robin")
    pending, call = proxy.post({"input": "hi"}, RESPONSES), await trio[0].next_call()
    if streamed:
        call.start()
        call.send(b'data: {"type":"response.created","response":{"id":"resp_1"}}\n\n')
        call.send(b'data: {"type":"response.completed"}\n\n')
        call.end()
    else:
        call.reply({"output": [{"id": "msg_1"}], "id": "resp_1"})
    await pending
    for status in (200, 200, 503):
        pending = proxy.post({"input": "and?", "previous_response_id": "resp_1"}, RESPONSES)
        (follow_up := await trio[0].next_call()).reply({}, status)
        assert (name_of(follow_up, trio), (await pending).status_code) == (name_of(call, trio), status)


@pytest.mark.parametrize(
    ("path", "preamble", "token"),
    [
        (CHAT, b'{"choices":[{"delta":{"role":"assistant"}}]}', b'{"choices":[{"delta":{"content":"a"}}]}'),
        (RESPONSES, b'{"type":"response.created"}', b'{"type":"response.output_item.added"}'),
        ("/v1/messages", b'{"type":"message_start"}', b'{"type":"content_block_start"}'),
    ],
)
async def test_the_scheduler_hears_of_the_first_token_once_and_not_early(
    proxy, backend, path, preamble, token
):
    heard, send = [], proxy.headway.dispatcher.send
    proxy.headway.dispatcher.send = lambda event: (heard.append(type(event)), send(event))
    reader, _ = await proxy.connect(wire(chat(stream=True), path))
    call = await backend.next_call()
    call.start()
    for frame, count in (
        (b": ping", 0),
        (b"data: " + preamble, 0),
        (b"data: " + token, 1),
        (b"data: " + token, 1),
    ):
        call.send(frame + b"\n\n")
        await reader.readuntil(frame)
        await asyncio.sleep(0)
        assert heard.count(events.FirstToken) == count
