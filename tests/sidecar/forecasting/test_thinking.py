"""A request that does not say whether to think is forecast as its model will answer."""

import asyncio
import json

import pytest

from policies.job import Job
from predictor import Prompt, Turn
from sidecar.forecasting.thinking import Habit, ThinkingHabits
from tests.support.dialects import DIALECTS, TEXT, THINKING, Run, tokens_of
from tests.support.proxy import CHAT, chat, eventually
from tests.support.thinking import PREDICTOR, thinking_told

THOUGHT = {"choices": [{"message": {"reasoning_content": "Hm", "content": "Yes"}, "finish_reason": "stop"}]}
PLAIN = {"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}
CAPPED = {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}
CAPPED["usage"] = {"prompt_tokens": 1, "completion_tokens": 1}


async def told(proxy, backend, reply=PLAIN, body=None, path=CHAT, tenant="ann", status=200):
    pending = proxy.post(body, path, headers={"X-Headway-Tenant": tenant})
    (await backend.next_call()).reply(reply, status)
    answer = await pending
    return thinking_told(answer) if answer.is_success else None


@pytest.fixture
async def ollama(serve, start):
    """It has a model that can think, and one that cannot."""
    backend = await serve("ollama")
    backend.probes["/api/tags"] = {"models": [{"name": f"{each}:latest", "digest": each} for each in "mn"]}

    async def show(call):
        if call.target != "/api/show":
            return backend.calls.put_nowait(call)
        return call.reply(
            {"capabilities": ["completion", *["thinking"] * (call.json["model"] == "m:latest")]}
        )

    backend.handler = show
    proxy = await start(backend, predictor=PREDICTOR)
    await eventually(lambda: not proxy.fleet.backends["backend-1"].engine.unsurveyed_models())
    return proxy, backend


async def test_the_first_request_is_forecast_as_the_engine_declares(ollama):
    assert await told(*ollama, THOUGHT) is True
    assert await told(*ollama, body=chat() | {"model": "n"}) is None


@pytest.mark.parametrize(
    "path, body, expected",
    [
        (CHAT, chat(reasoning_effort="none"), False),
        ("/api/generate", {"model": "m", "prompt": "hi", "raw": True, "stream": False}, None),
        (CHAT, {"model": "m", "messages": [{"role": "assistant", "content": "Once"}]}, None),
    ],
)
async def test_a_request_that_decides_for_itself_is_left_alone_and_proves_nothing(
    ollama, path, body, expected
):
    for _ in range(2):
        assert await told(*ollama, PLAIN, body, path) is expected
    assert await told(*ollama) is True


async def test_answers_outrank_the_declaration_in_both_directions(ollama):
    assert [await told(*ollama, PLAIN) for _ in range(2)] == [True, None]
    assert [await told(*ollama, THOUGHT, chat() | {"model": name}) for name in ("n", "N:latest")] == [
        None,
        True,
    ]


async def test_one_tenants_prompts_change_only_its_own_forecasts(ollama):
    for _ in range(10):
        await told(*ollama, PLAIN, chat("/no_think"), tenant="mallory")
    assert await told(*ollama, PLAIN, tenant="mallory") is None
    assert await told(*ollama, THOUGHT, tenant="ann") is True


async def test_an_answer_that_could_not_have_shown_thinking_proves_nothing(ollama):
    completion = {"model": "m", "prompt": "hi"}
    assert [await told(*ollama, PLAIN, completion, "/v1/completions") for _ in range(2)] == [True, True]
    await told(*ollama, CAPPED)
    await told(*ollama, PLAIN, chat(include_reasoning=False))
    await told(*ollama, {"error": "no"}, status=400)
    assert await told(*ollama) is True


async def test_the_backend_gets_the_clients_own_bytes(ollama):
    proxy, backend = ollama
    content = json.dumps(chat(stream=True), indent=1).encode()
    pending = proxy.post(content=content)
    (call := await backend.next_call()).reply(THOUGHT)
    assert (thinking_told(await pending), call.body) == (True, content)


async def test_a_retry_keeps_its_place_although_its_forecast_has_changed(start, backend):
    proxy = await start(predictor=PREDICTOR)
    proxy.post(chat("first"))
    first = await backend.next_call()
    leaver = await proxy.enqueue(chat("again"))
    await proxy.enqueue(chat("blocker"), headers={"X-Headway-Class": "interactive"})
    await asyncio.sleep(0.05)
    leaver.cancel()
    before = await proxy.record(0)
    first.reply(THOUGHT)
    blocker = await backend.next_call()
    await proxy.enqueue(chat("again"))
    blocker.reply(THOUGHT)
    (await backend.next_call()).reply(THOUGHT)
    after = await proxy.record(3)
    assert (before.predicted_tokens, after.predicted_tokens) == (100, 1000)
    assert after.inherited_s > 0


async def test_thinking_that_comes_as_a_surprise_is_not_counted_twice(start, backend):
    proxy, reply = (
        await start(predictor=PREDICTOR, learning=True, slots=8),
        THOUGHT | {"usage": {"prompt_tokens": 1, "completion_tokens": 1000}},
    )
    for count in (8, 1):
        pending = [proxy.post(chat()) for _ in range(count)]
        for call in [await backend.next_call() for _ in pending]:
            call.reply(reply)
        await asyncio.gather(*pending)
    assert [(await proxy.record(at)).predicted_tokens for at in (7, 8)] == [100, 1000]


async def test_no_request_waits_for_a_question_that_hangs(serve, start):
    backend = await serve("ollama")
    backend.probes["/api/tags"] = {"models": [{"name": "m:latest", "digest": "1"}]}
    proxy = await start(backend, predictor=PREDICTOR)
    question = await backend.next_call()
    assert (question.target, await told(proxy, backend, CAPPED)) == ("/api/show", None)
    question.reply({"capabilities": ["thinking"]})
    await eventually(lambda: proxy.fleet.thinks_unasked("m", CHAT))
    assert await told(proxy, backend) is True


@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
async def test_any_server_is_known_by_its_first_stream(start, backend, dialect):
    proxy, forecasts = await start(predictor=PREDICTOR), []
    thinking = tokens_of(THINKING, "Hm") if dialect.thinks else tokens_of(TEXT, "<think>", "Hm", "</think>")
    for tokens in (thinking, [], [], []):
        pending = proxy.post(dialect.request("hi", stream=True), dialect.path)
        (call := await backend.next_call()).start(dialect.content_type)
        for frame in dialect.frames(Run(tokens + tokens_of(TEXT, *"abcdefgh"))):
            call.send(frame)
        call.end()
        forecasts.append(thinking_told(await pending))
    assert forecasts == [None, True, None, None]


@pytest.mark.parametrize("declared", [True, False])
def test_a_newcomer_follows_the_declaration_until_two_more_tenants_deny_it_than_bear_it_out(declared):
    habit = Habit(declared)
    for tenant, thought, expected in [
        *[("ann", not declared, declared)] * 5,
        ("bob", not declared, not declared),
        ("eve", declared, declared),
    ]:
        habit.observe(tenant, thought=thought)
        assert habit.thinks_for("newcomer") is expected


def test_one_odd_answer_does_not_undo_a_habit_but_a_few_do():
    habit = Habit(False)
    for thought in [True] * 100 + [False]:
        habit.observe("ann", thought=thought)
    assert habit.thinks_for("ann")
    for _ in range(3):
        habit.observe("ann", thought=False)
    assert not habit.thinks_for("ann")


async def test_invented_names_do_not_push_out_the_habit_of_a_model_in_use(proxy):
    habits, prompt = ThinkingHabits(proxy.fleet), Prompt([Turn("user", "Hi")])

    def habit_of(model):
        return habits.habit_of(Job(id="", arrival_s=0, model=model), CHAT, {}, prompt)

    habit_of("m").observe("ann", thought=True)
    for number in range(2000):
        habit_of(f"invented-{number}")
        assert habit_of("m").thinks_for("ann")
