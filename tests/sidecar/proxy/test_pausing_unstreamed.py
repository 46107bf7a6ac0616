"""An unstreamed request is streamed from its engine, and its client has what the engine would have sent."""

import asyncio
import gzip

import pytest

from policies.job import Outcome
from tests.support.answers import answer_of
from tests.support.dialect_stage import CALL, SPEECH, WITH_TURNS, DialectStage, dialects
from tests.support.dialects import DIALECTS, PROMPT_TOKENS
from tests.support.engine import ASK
from tests.support.proxy import CHAT

OWN_REPLY = {"from": "the engine"}
RETRIES_OFF = {"max_retries": 0}
ON_CHAT = dialects("llama.cpp", CHAT)


def on(chosen):
    return pytest.mark.parametrize("stage", chosen, ids=str, indirect=True)


@pytest.fixture(params=WITH_TURNS, ids=str)
def stage(request, serve, start):
    return DialectStage(request.param, serve, start)


async def begun(stage, **settings):
    """Its first attempt, which has sent two words."""
    await stage.open(**settings)
    await stage.begin(stream=False)
    await stage.say(SPEECH, until=b" two")
    return stage.attempt


async def assert_is_run_again_as_it_was_sent(stage, status=200, tools=False):
    again = await stage.next_attempt()
    assert again.json == stage.request(stream=False, tools=tools)
    again.reply(OWN_REPLY, status)
    reply = await stage.long
    assert (reply.status_code, reply.json()) == (status, OWN_REPLY)


@on([dialect for dialect in DIALECTS if not dialect.note])
async def test_the_reply_is_one_object_with_the_engines_headers_and_ours(stage):
    await stage.open()
    call = await stage.begin(stream=False)
    assert call.json["stream"] is True
    call.raw(
        f"HTTP/1.1 200 OK\r\nContent-Type: {stage.dialect.content_type}\r\nCache-Control: no-cache\r\n"
        "Access-Control-Allow-Origin: *\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    )
    call.send(b"".join(stage.frames_of(SPEECH)))
    call.end()
    assert await stage.answer() == answer_of(SPEECH)
    reply, record = await stage.long, await stage.record()
    assert reply.headers["content-type"].startswith("application/json")
    assert (reply.headers["content-length"], reply.headers["x-request-id"]) == (
        str(len(reply.content)),
        "long",
    )
    assert reply.headers["access-control-allow-origin"] == "*"
    assert reply.headers.keys().isdisjoint({"cache-control", "x-accel-buffering", "transfer-encoding"})
    assert (record.prompt_tokens, record.output_tokens) == (PROMPT_TOKENS, len(SPEECH))


@on(ON_CHAT)
@pytest.mark.parametrize("resumed", [False, True], ids=["assembled", "resumed"])
async def test_a_gateway_that_buffers_and_compresses_streams_changes_nothing(stage, resumed):
    await stage.open()
    call = await stage.begin(stream=resumed, headers={"Accept-Encoding": "gzip"})
    if resumed:
        await stage.say(SPEECH, until=b" two")
        call = await stage.pause()
    body, head = b"".join(stage.frames_of(SPEECH, 2 * resumed)), "Content-Type: text/event-stream\r\n"
    if call.header("accept-encoding"):
        body, head = gzip.compress(body), head + "Content-Encoding: gzip\r\n"
    call.raw(f"HTTP/1.1 200 OK\r\n{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    assert await stage.answer() == answer_of(SPEECH)
    assert ("json" in (await stage.long).headers["content-type"]) is not resumed


@on(ON_CHAT)
@pytest.mark.parametrize("status", [200, 400])
async def test_a_reply_that_is_no_stream_passes_as_it_is(stage, status):
    await stage.open()
    (await stage.begin(stream=False)).reply(OWN_REPLY, status)
    reply = await stage.long
    assert (reply.status_code, reply.json()) == (status, OWN_REPLY)


@on([dialect for dialect in WITH_TURNS if dialect.error_frame(500, "")])
@pytest.mark.parametrize("paused", [False, True], ids=["first attempt", "resumed"])
async def test_an_error_in_mid_stream_is_the_reply_with_its_status(stage, paused):
    call = await begun(stage)
    if paused:
        (call := await stage.pause()).start(stage.dialect.content_type)
    call.send(stage.dialect.error_frame(400, "too long"))
    call.end()
    reply = await stage.long
    assert (reply.status_code, [*reply.json()], "too long" in reply.text) == (400, ["error"], True)
    assert (await stage.record()).outcome is Outcome.BACKEND_ERROR


@on(dialects("llama.cpp"))
@pytest.mark.parametrize("retries", [{}, RETRIES_OFF], ids=["retries on", "retries off"])
async def test_an_error_that_only_a_stream_with_tools_may_meet_is_not_the_reply(stage, retries):
    await stage.open(retries=retries)
    call = await stage.begin(stream=False, tools=True)
    await stage.say(SPEECH + CALL, until=b"half")
    call.send(stage.dialect.error_frame(500, "Invalid diff: now finding less tool calls!"))
    call.end()
    if retries == RETRIES_OFF:
        assert ((await stage.long).status_code, stage.attempts.empty()) == (500, True)
    else:
        await assert_is_run_again_as_it_was_sent(stage, tools=True)


@on([dialect for dialect in dialects("ollama") if not dialect.error_frame(500, "")])
@pytest.mark.parametrize("status", [200, 500])
async def test_a_stream_that_just_stops_is_run_again_for_the_engines_own_verdict(stage, status):
    """Ollama ends a stream so both when its model repeats itself and when its runner dies."""
    call, blamed = await begun(stage), []
    stage.proxy.fleet.report_failure = lambda *failure: blamed.append(failure)
    call.end()
    await assert_is_run_again_as_it_was_sent(stage, status)
    assert blamed == []


@on(dialects("ollama", "/api/chat"))
async def test_an_answer_that_ollama_ends_for_repeating_itself_is_the_reply_as_far_as_it_got(stage):
    (await begun(stage)).end()
    reply = (await stage.long).raise_for_status().json()
    assert (reply["message"]["content"], reply["done"]) == ("One two", False)


@on(dialects("ollama", "/v1/messages"))
async def test_text_on_both_sides_of_a_call_is_one_block_before_it(stage):
    await stage.open()
    await stage.begin(stream=False, tools=True)
    stage.finish([*SPEECH[:2], *CALL, *SPEECH[2:]])
    blocks = (await stage.long).json()["content"]
    assert [block.get("text") or block["name"] for block in blocks] == ["One two three four", "write"]


@on(ON_CHAT)
async def test_a_stream_with_an_unreadable_frame_is_run_again_and_no_word_is_lost(stage):
    await stage.open()
    call = await stage.begin(stream=False)
    call.start()
    call.send(b"".join(stage.frames_of(SPEECH)).replace(b" two", b" \xff"))
    call.end()
    await assert_is_run_again_as_it_was_sent(stage)


@on(ON_CHAT)
@pytest.mark.parametrize(("fault", "retries"), [("end", RETRIES_OFF), ("die", RETRIES_OFF), ("die", {})])
async def test_half_an_answer_is_never_the_reply(stage, fault, retries):
    getattr(await begun(stage, retries=retries), fault)()
    reply = await stage.long
    assert (reply.status_code, [*reply.json()], stage.attempts.empty()) == (502, ["error"], True)


async def test_a_resume_that_is_refused_is_run_again_whole(stage):
    await begun(stage)
    (await stage.pause()).reply({"error": "no"}, 400)
    await assert_is_run_again_as_it_was_sent(stage)


@on(ON_CHAT)
async def test_a_batch_answer_that_cannot_be_paused_is_restarted(stage):
    stage.closes_turn = True
    first = await begun(stage)
    stage.ask()
    (await asyncio.wait_for(stage.urgent.get(), 10)).reply({}, 400)
    await asyncio.wait_for(first.hung_up.wait(), 10)
    await assert_is_run_again_as_it_was_sent(stage)


@on(ON_CHAT)
async def test_a_client_that_leaves_stops_the_engine_and_is_charged_what_it_wrote(stage):
    call = await begun(stage)
    written = stage.progress.tokens
    stage.long.cancel()
    await asyncio.wait_for(call.hung_up.wait(), 10)
    record = await stage.record()
    assert (record.outcome, record.output_tokens) == (Outcome.CANCELLED, written)


async def test_an_answer_whose_backend_dies_goes_on_elsewhere(stage):
    (await begun(stage, backends=2)).die()
    assert b"One two" in (await stage.next_attempt()).body
    stage.finish(SPEECH, skipped=2)
    assert (await stage.answer(), (await stage.record()).failovers) == (answer_of(SPEECH), 1)


async def test_an_answer_that_the_next_backend_cannot_continue_is_run_again_there(stage):
    stage.closes_turn = True
    (await begun(stage, backends=2)).die()
    await assert_is_run_again_as_it_was_sent(stage)


@on(ON_CHAT)
async def test_an_answer_that_breaks_before_its_usage_is_run_again_and_not_sent_without(stage):
    await stage.open(backends=2)
    call = await stage.begin(stream=False)
    await stage.say(SPEECH, until=b'"stop"')
    call.die()
    await assert_is_run_again_as_it_was_sent(stage)


@on(ON_CHAT)
@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"preempt": "off"}, {}),
        ({"preempt": "off", "backends": 2, "retries": RETRIES_OFF}, {}),
        ({}, {"seed": 1}),
        ({}, {"max_tokens": 8}),
        ({}, {"logprobs": True}),
        ({}, {"echo": True}),
        ({}, {"messages": [{"role": "user", "content": ASK}, {"role": "assistant", "content": "So,"}]}),
    ],
)
async def test_a_request_that_could_not_be_cut_goes_as_it_was_sent(stage, settings, fields):
    await stage.open(**settings)
    assert (await stage.begin(stream=False, **fields)).json == stage.request(stream=False, **fields)
