"""A tool call is held back until its answer ends, so that the answer can be paused or moved inside it."""

import asyncio
import math
from dataclasses import replace

import pytest

from policies.job import Outcome, Progress
from sidecar.protocols import codec_of
from sidecar.proxy import held_calls, response
from sidecar.proxy.held_calls import MAX_HELD_S, HeldCalls
from tests.support.answers import answer_of
from tests.support.dialect_stage import CALL, SPEECH, WITH_TURNS, DialectStage, dialects
from tests.support.dialects import Run
from tests.support.proxy import CHAT, eventually, wire

SCRIPT = SPEECH + CALL
(LLAMA_CHAT,) = dialects("llama.cpp", CHAT)


def on(chosen):
    return pytest.mark.parametrize("stage", chosen, ids=str, indirect=True)


@pytest.fixture(params=WITH_TURNS, ids=str)
def stage(request, serve, start):
    return DialectStage(request.param, serve, start)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "unstreamed"])
async def test_an_answer_is_paused_inside_its_call_and_goes_on_from_before_it(stage, stream):
    await stage.open()
    await stage.begin(tools=True, stream=stream)
    await stage.say(SCRIPT, until=b"half")
    resumed = await stage.pause()
    assert (b"One two three four" in resumed.body, b"half" in resumed.body) == (True, False)
    stage.finish(SCRIPT, skipped=len(SPEECH))
    drops_text = not stream and str(stage.dialect) == "ollama /v1/responses"  # as it does beside a call
    assert await stage.answer() == replace(answer_of(SCRIPT), **({"text": ""} if drops_text else {}))
    record = await stage.record()
    assert (record.outcome, record.pauses, record.output_tokens) == (Outcome.COMPLETED, 1, len(SCRIPT))


@pytest.mark.parametrize("script", [SCRIPT, CALL], ids=["after text", "alone"])
async def test_an_answer_whose_backend_dies_inside_its_call_goes_on_elsewhere(stage, script):
    await stage.open(backends=2)
    await stage.begin(tools=True)
    await stage.say(script, until=b"half")
    stage.attempt.die()
    await stage.next_attempt()
    stage.finish(script, skipped=len(script) - len(CALL))
    assert (await stage.answer(), (await stage.record()).failovers) == (answer_of(script), 1)


@on(dialects("llama.cpp"))
@pytest.mark.parametrize("fault", ["dies", "stops", "says so"])
async def test_half_a_call_is_not_sent_with_the_error_that_ends_it(stage, fault):
    await stage.open()
    call = await stage.begin(tools=True)
    await stage.say(SCRIPT, until=b"half")
    if fault == "says so":
        call.send(stage.dialect.error_frame(500, "no"))
    (call.die if fault == "dies" else call.end)()
    *frames, last = (await stage.long).content.strip().split(b"\n\n")
    assert (b" four" in frames[-1], b"error" in last) == (True, True)


@on(dialects("ollama"))
@pytest.mark.parametrize("has_head", [False, True], ids=["no head", "a head"])
async def test_a_call_that_ollama_writes_in_silence_is_paused_before_any_frame(stage, has_head):
    await stage.open()
    first = await stage.begin(tools=True)
    if has_head:
        first.start(stage.dialect.content_type)
    assert (await stage.pause()).body == first.body
    stage.finish(CALL)
    assert (await stage.answer(), (await stage.record()).pauses) == (answer_of(CALL), 1)


@on(dialects("ollama", "/api/chat"))
async def test_the_time_to_reread_a_long_answer_is_not_taken_for_a_call(stage):
    stage.prompt_tokens = lambda body: 10_000 if len(body["messages"]) > 1 else 1
    await stage.open()
    await stage.begin(tools=True)
    await stage.say(SCRIPT, until=b" four")
    paused_s = asyncio.get_running_loop().time()
    await stage.pause()
    (job,) = stage.proxy.scheduler.running()
    assert stage.progress.unkept_since_s > paused_s + stage.proxy.scheduler.cost_model(job.queue_key).seconds(
        9000, 0
    )


@on(dialects("ollama", "/api/chat"))
async def test_with_retries_off_a_silent_call_is_not_run_twice(stage):
    await stage.open(retries={"max_retries": 0})
    await stage.begin(tools=True)
    sent, send = [], stage.proxy.headway.dispatcher.send
    stage.proxy.headway.dispatcher.send = lambda event: (sent.append(type(event).__name__), send(event))
    stage.ask()
    await eventually(lambda: "KeepRunning" in sent)
    stage.finish(CALL)
    assert (await stage.answer(), (await stage.record()).pauses) == (answer_of(CALL), 0)


@on([LLAMA_CHAT])
async def test_silence_is_taken_for_a_call_only_where_the_engine_withholds_them(stage):
    await stage.open()
    await stage.begin(tools=True)
    assert stage.progress.unkept_since_s == math.inf


@on([LLAMA_CHAT])
async def test_a_client_that_leaves_inside_a_call_is_charged_for_it(stage):
    await stage.open()
    await stage.begin(tools=True)
    await stage.say(SCRIPT, until=b"whole")
    stage.long.cancel()
    record = await stage.record()
    assert (record.outcome, record.output_tokens) == (Outcome.CANCELLED, 1 + len(SCRIPT))  # with the role


@on([LLAMA_CHAT])
async def test_the_client_has_comments_while_a_call_is_held_and_the_call_once_it_is_too_long(
    stage, monkeypatch
):
    monkeypatch.setattr(response, "_COMMENT_EVERY_S", 0.0)
    await stage.open()
    headers = "X-Request-Id: long\r\nX-Headway-Class: batch\r\n"
    reader, _ = await stage.proxy.connect(wire(stage.request(tools=True), headers=headers))
    call = await stage.next_attempt()
    *pieces, finish, _, _ = await stage.say(SCRIPT, until=b" four")
    for count, piece in enumerate(pieces[:2], stage.progress.tokens + 1):
        call.send(piece)
        await eventually(lambda: stage.progress.tokens == count)  # noqa: B023
    assert b"write" not in await asyncio.wait_for(reader.readuntil(b": waiting\n\n"), 10)

    monkeypatch.setattr(held_calls, "MAX_HELD_S", -1.0)
    call.send(pieces[2])
    await asyncio.wait_for(reader.readuntil(b"".join(pieces)), 10)
    stage.ask()
    await eventually(lambda: stage.progress.interruption.name == "NONE")
    call.send(finish)
    call.end()
    record = await stage.record()
    assert (record.outcome, record.pauses, record.unpausable) == (Outcome.COMPLETED, 0, "tools")


@on([LLAMA_CHAT])
async def test_an_answer_that_breaks_after_its_call_and_its_finish_is_only_closed(stage):
    await stage.open(backends=2)
    await stage.begin(tools=True)
    await stage.say(SCRIPT, until=b'"usage"')
    stage.attempt.die()
    assert (await stage.answer(), stage.attempts.empty()) == (answer_of(SCRIPT), True)


def test_the_work_that_a_cut_would_lose_runs_from_the_last_words_until_the_call_is_released():
    codec, progress = codec_of(CHAT), Progress()
    calls = HeldCalls(codec, codec.continuation(CHAT), progress)
    *words, first, second, third, _, _, _ = LLAMA_CHAT.frames(Run(SCRIPT))
    assert calls.filter(b"".join(words), 10.0) == b"".join(words)
    assert (calls.filter(first, 12.0), calls.filter(second, 10.0 + MAX_HELD_S)) == (b"", b"")
    assert progress.unkept_s(40.0) == 30.0
    assert calls.filter(third, 11.0 + MAX_HELD_S) == first + second + third


@on(dialects("llama.cpp", CHAT) + dialects("ollama", "/api/chat"))
async def test_a_cut_waits_until_no_stop_string_could_span_it(stage):
    await stage.open()
    stop = {"stop": [" two more"]}
    call = await stage.begin(**({"options": stop} if stage.native else stop))
    next_word, *_ = await stage.say(SPEECH, until=b" two")
    pausing = asyncio.create_task(stage.pause())
    await eventually(lambda: any(map(stage.proxy.scheduler.is_stopping, stage.proxy.scheduler.running())))
    await stage.proxy.admin("/metrics")  # a round trip, in which a cut that did not wait would be begun
    assert not stage.checking.is_set()
    call.send(next_word)
    assert (await pausing).json["messages"][-1]["content"] == "One two three"
    stage.finish(SPEECH, skipped=3)
    assert await stage.answer() == answer_of(SPEECH)
