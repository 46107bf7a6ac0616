"""What an answer shows as it runs changes the waits behind it, and whether it is paused."""

import asyncio

import pytest

from sidecar.protocols.continuations.tail import Tail
from tests.support.dialect_stage import CALL, WITH_TURNS, DialectStage, dialects
from tests.support.dialects import TEXT, THINKING, Run, tokens_of
from tests.support.pausing_stage import BATCH
from tests.support.proxy import CHAT, chat, eventually

THOUGHT = tokens_of(THINKING, "Hm", ",", " pondered")
WORDS = tokens_of(TEXT, "One", " two", " three", " four")
LOOP = tokens_of(TEXT, " And", " so", " on", " and", " so", " forth", ".") * 30
LLAMA_CHAT = dialects("llama.cpp", "chat")[0]


class Speaker:
    """Sends a script in parts."""

    def __init__(self, call, dialect, script):
        self._call, self._frames = call, iter(dialect.frames(Run(script)))
        call.start(dialect.content_type)

    def say(self, until):
        for frame in self._frames:
            self._call.send(frame)
            if until in frame:
                return


async def join_the_queue(proxy):
    """Returns a way to ask for its expected wait, as its client would."""
    await proxy.enqueue(chat("900000000"), headers=BATCH | {"X-Request-Id": "behind"})

    async def wait_ms():
        return (await proxy.http.get("/headway/requests/behind")).json()["eta_ms"]

    return wait_ms


async def comes_to(figure, condition):
    async with asyncio.timeout(10):
        while not condition(latest := await figure()):
            await asyncio.sleep(0.02)
    return latest


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "assembled"])
@pytest.mark.parametrize("dialect", WITH_TURNS, ids=str)
async def test_the_wait_falls_when_thinking_ends(serve, start, dialect, stream):
    stage = DialectStage(dialect, serve, start)
    await stage.open()
    speaker = Speaker(await stage.begin(stream=stream), dialect, THOUGHT + WORDS)
    speaker.say(b"pondered")
    await eventually(lambda: stage.progress.tokens)
    wait_ms = await join_the_queue(stage.proxy)
    while_thinking_ms = await wait_ms()
    speaker.say(b"two")
    await comes_to(wait_ms, lambda ms: ms < while_thinking_ms / 4)


@pytest.mark.parametrize("dialect", [*dialects("llama.cpp"), *dialects("ollama", "/api")], ids=str)
async def test_the_wait_falls_when_a_call_begins_though_its_client_cannot_see_it(serve, start, dialect):
    stage = DialectStage(dialect, serve, start)
    await stage.open()
    speaker = Speaker(await stage.begin(tools=True), dialect, WORDS + CALL)
    speaker.say(b"four")
    await eventually(lambda: stage.progress.tokens)
    wait_ms = await join_the_queue(stage.proxy)
    before_ms = await wait_ms()
    if dialect.engine != "ollama":  # which falls silent
        speaker.say(b"half")
    await comes_to(wait_ms, lambda ms: ms < before_ms / 4)


async def test_the_wait_covers_a_loop_up_to_its_limit_until_the_loop_ends(proxy, backend):
    proxy.post(chat("100", stream=True, max_tokens=30_000))
    script = WORDS + LOOP + tokens_of(TEXT, " And", " Enough")
    speaker = Speaker(await backend.next_call(), LLAMA_CHAT, script)
    speaker.say(b"four")
    job = await eventually(lambda: next(each for each in proxy.scheduler.running()))
    wait_ms, forecast = await join_the_queue(proxy), job.length
    before_ms = await wait_ms()
    for _ in range(30):
        speaker.say(b"forth")
    await comes_to(wait_ms, lambda ms: ms > 100 * before_ms)
    assert job.length.mean == pytest.approx(30_000, rel=0.01)
    speaker.say(b"Enough")
    await comes_to(wait_ms, lambda ms: ms < 5 * before_ms)
    assert job.length is forecast


async def test_each_of_many_answers_is_revised_in_its_turn(start, backend):
    proxy, speakers = await start(slots=40), []
    for _ in range(40):
        proxy.post(chat("9000", stream=True))
        speakers.append(Speaker(await backend.next_call(), LLAMA_CHAT, THOUGHT * 10 + WORDS))
        for _ in range(10):
            speakers[-1].say(b"pondered")
    await join_the_queue(proxy)
    for speaker in speakers:
        speaker.say(b"four")
    await eventually(lambda: all(job.length.mean < 2000 for job in proxy.scheduler.running()))
    assert proxy.scheduler.running_count == 40


async def long_answer_on_llama(serve, start, script, until, question):
    backend = await serve("llama.cpp")
    stage = DialectStage(LLAMA_CHAT, lambda kind: asyncio.sleep(0, backend), start)
    await stage.open()

    async def route(call):
        if call.target == CHAT and question.encode() in call.body:
            return stage.attempts.put_nowait(call)
        return await stage(call)

    backend.handler = route
    stage.long = stage.proxy.post(chat(question, stream=True), headers={"X-Request-Id": "long"})
    await stage.next_attempt()
    await stage.say(script, until)
    return stage


@pytest.mark.parametrize("until, is_paused", [(b"pondered", True), (b"two", False)])
async def test_an_answer_makes_way_while_it_thinks_but_not_once_it_has_thought(
    serve, start, until, is_paused
):
    stage = await long_answer_on_llama(serve, start, THOUGHT + WORDS, until, "2000 tokens")
    stage.may_render.clear()
    await stage.proxy.enqueue(chat("300"))
    assert any(map(stage.proxy.scheduler.is_stopping, stage.proxy.scheduler.running())) is is_paused


async def test_an_answer_that_seemed_about_to_end_makes_way_once_it_loops(serve, start):
    script = WORDS + LOOP + tokens_of(TEXT, " Enough")
    stage = await long_answer_on_llama(serve, start, script, b"four", "200 tokens")
    await stage.proxy.enqueue(chat("120"))
    assert not any(map(stage.proxy.scheduler.is_stopping, stage.proxy.scheduler.running()))
    stage.attempt.send(b"".join(stage.frames_of(script)[len(WORDS) + 1 :][: len(LOOP)]))
    assert (await asyncio.wait_for(stage.urgent.get(), 10)).json["messages"] == chat("120")["messages"]
    assert stage.proxy.scheduler.paused_count == 1


async def test_an_answer_that_starts_over_has_its_forecast_again(serve, start):
    stage = DialectStage(LLAMA_CHAT, serve, start)
    await stage.open()
    call = await stage.begin(stream=False)
    job = next(stage.proxy.scheduler.running())
    Speaker(call, LLAMA_CHAT, THOUGHT + WORDS).say(b"two")
    forecast = job.length
    await join_the_queue(stage.proxy)
    await eventually(lambda: job.length is not forecast)
    call.send(b"data: {broken\n\n" + b"".join(stage.frames_of(WORDS)[-3:]))
    call.end()
    await stage.next_attempt()
    assert job.length is forecast


async def test_no_frame_is_read_while_nobody_waits_and_a_failure_to_read_costs_no_request(
    proxy, backend, monkeypatch, caplog
):
    looks = []
    monkeypatch.setattr(Tail, "skip_ahead", lambda tail, *_: looks.append(tail) or {}["secret"])
    pending = proxy.post(chat(stream=True))
    speaker = Speaker(call := await backend.next_call(), LLAMA_CHAT, THOUGHT + WORDS)
    speaker.say(b"two")
    await asyncio.sleep(0.7)
    assert not looks
    await join_the_queue(proxy)
    await eventually(lambda: len(looks) > 1)
    speaker.say(b"[DONE]")
    call.end()
    assert b"four" in (await pending).content
    assert caplog.text.count("reading an answer raised KeyError") == 1
    assert "secret" not in caplog.text
