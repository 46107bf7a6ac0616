"""What can happen in each phase of a pause. The tests send the long answer's frames one by one."""

import asyncio

import pytest

from policies.job import Outcome
from sidecar.proxy import resuming
from sidecar.tools.doctor.pausing import examine_pausing
from tests.support.backend import ScriptedBackend
from tests.support.engine import PROMPT_TOKENS, text_in
from tests.support.pausing_stage import Stage
from tests.support.proxy import eventually

CALL = {"tool_calls": [{"function": {"name": "look"}}]}
on_ollama = pytest.mark.parametrize("stage", ["ollama"], indirect=True)
on_llama = pytest.mark.parametrize("stage", ["llama.cpp"], indirect=True)


@pytest.fixture(params=["ollama", "llama.cpp"])
async def stage(request, start):
    async with ScriptedBackend(request.param) as backend:
        backend.probes["/props"] = {"total_slots": 1, "default_generation_settings": {"n_ctx": 4096}}
        backend.probes["/api/ps"] = {"models": [{"name": "m:latest"}]}
        backend.handler = Stage(backend, request.param, start)
        yield backend.handler


WORDS = ["one", *[" word"] * 9]
TEXT = "".join(WORDS)


async def test_a_compressed_request_is_paused_three_times_and_no_more(stage):
    await stage.open()
    await stage.begin(*WORDS, zipped=True)
    for word in (" é", " two", " three"):
        await stage.pause_then(word)
    assert stage.attempt.json["messages"][1:] == [{"role": "assistant", "content": TEXT + " é two"}]
    stage.ask()
    events, record = await stage.end()
    assert text_in(events) == TEXT + " é two three"
    assert (record.pauses, record.prompt_tokens, record.output_tokens) == (3, PROMPT_TOKENS, len(WORDS) + 3)


async def test_a_reload_that_lowers_the_body_limit_spares_a_paused_request(stage):
    await stage.open()
    await stage.begin(*WORDS, zipped=True)
    stage.ask()
    call = await stage.urgent_call()
    stage.proxy.headway.budget.max_body_bytes = stage.proxy.headway.budget.max_total_bytes = 10
    call.reply({}, 400)
    await stage.next_attempt(" end")
    assert text_in((await stage.end())[0]) == TEXT + " end"


@pytest.mark.parametrize("change", ["the waiter leaves", "pausing is turned off"])
async def test_nothing_is_paused_once_the_reason_has_gone(stage, change):
    await stage.open()
    await stage.begin(*WORDS)
    urgent = await stage.ask_and_hold_the_check()
    if change == "the waiter leaves":
        urgent.cancel()
        await eventually(lambda: stage.proxy.records)
    else:
        headway = stage.proxy.headway
        headway.reconfigure(headway.settings.model_copy(update={"preempt": "off"}))
    stage.may_render.set()
    assert (await stage.end())[1].pauses == 0


async def test_a_client_that_leaves_during_the_check_frees_the_slot(stage):
    await stage.open()
    await stage.begin(*WORDS)
    await stage.ask_and_hold_the_check()
    stage.long.cancel()
    await stage.urgent_call()
    record = await stage.record()
    assert (record.outcome, record.pauses) == (Outcome.CANCELLED, 0)


@on_ollama
async def test_a_client_that_leaves_during_the_count_frees_the_slot(stage):
    await stage.open()
    await stage.begin(*WORDS, " é")
    stage.may_count.clear()
    stage.ask()
    await asyncio.wait_for(stage.counting.wait(), 5)
    stage.long.cancel()
    await stage.urgent_call()
    assert ((await stage.record()).outcome, stage.attempts.empty()) == (Outcome.CANCELLED, True)


async def test_a_drain_waits_for_a_paused_answer(stage):
    await stage.open()
    await stage.begin(*WORDS)
    stage.ask()
    call = await stage.urgent_call()
    draining = asyncio.create_task(stage.proxy.headway.drain())
    await asyncio.sleep(0.02)
    call.reply({}, 400)
    await stage.next_attempt(" end")
    assert text_in((await stage.end())[0]) == TEXT + " end"
    await asyncio.wait_for(draining, 5)


async def test_a_fault_in_the_check_still_answers_the_scheduler(stage, monkeypatch, caplog):
    async def broken(*_):
        raise RecursionError

    monkeypatch.setattr(resuming, "find_resumption", broken)
    await stage.open()
    await stage.begin(*WORDS)
    stage.ask()
    await eventually(lambda: "could not be paused" in caplog.text, 3)
    assert not stage.is_stopping()
    events, record = await stage.end()
    assert (text_in(events), record.unpausable) == (TEXT, "api")


async def test_a_render_that_fails_is_not_held_against_the_template(stage):
    await stage.open()
    await stage.begin(*WORDS)
    stage.render_status = 503
    stage.ask()
    await asyncio.wait_for(stage.checking.wait(), 5)
    assert (await stage.end())[1].unpausable == "api"
    (await stage.urgent_call()).reply({}, 400)
    stage.render_status = 200
    await stage.begin(*WORDS)
    await stage.pause_then(" end")


@pytest.mark.parametrize(
    ("render_status", "turn_end", "found"),
    [(200, "", "can be paused"), (200, "<end>", "closes the last turn"), (401, "", "would not render")],
)
async def test_doctor_tells_a_refusal_from_a_closed_template(stage, render_status, turn_end, found):
    await stage.open()
    stage.render_status, stage.turn_end = render_status, turn_end
    (finding,) = await examine_pausing(stage.proxy.headway.fleet.backends["backend-1"])
    assert found in finding.found


async def test_an_answer_that_ends_while_a_cut_point_is_awaited_is_not_labelled_unpausable(stage):
    await stage.open()
    await stage.begin(*WORDS, "\n")
    stage.ask()
    await asyncio.sleep(0.1)
    stage.attempt.send(stage.last_frame())
    await asyncio.sleep(0.05)
    stage.attempt.end()
    assert (await stage.result())[1].unpausable == "unchecked"


@pytest.mark.parametrize("comes_back", ["the same", "closing the turn", "as another engine", "never"])
async def test_a_backend_that_goes_away_during_a_pause_never_starts_the_answer_again(stage, comes_back):
    await stage.open()
    await stage.begin(*WORDS)
    stage.ask()
    call = await stage.urgent_call()
    backend = stage.proxy.headway.fleet.backends["backend-1"]
    backend.failed("is unreachable")
    if comes_back == "as another engine":
        stage.backend.probes = {}
    stage.turn_end = "<end>" if comes_back == "closing the turn" else ""
    await backend.check()
    if comes_back == "never":
        await stage.backend.stop()
    call.reply({}, 400)
    if comes_back == "the same":
        await stage.next_attempt(" end")
        assert text_in((await stage.end())[0]) == TEXT + " end"
    else:
        events, record = await stage.result()
        assert (text_in(events), "error" in events[-1], record.outcome) == (
            TEXT,
            True,
            Outcome.BACKEND_FAILED,
        )


async def test_a_resumed_attempt_may_leave_its_last_frame_unterminated(stage):
    await stage.open()
    await stage.begin(*WORDS)
    await stage.pause_then(" end")
    stage.attempt.send(stage.last_frame().rstrip())
    stage.attempt.end()
    record = (await stage.result())[1]
    assert (record.outcome, record.output_tokens) == (Outcome.COMPLETED, len(WORDS) + 1)


@on_llama
async def test_a_stream_is_pinged_while_it_waits_and_while_it_is_paused(stage):
    await stage.open(queue={"ping_interval_s": 0.02})
    stage.ask()
    ahead = await stage.urgent_call()
    asyncio.get_running_loop().call_later(0.15, ahead.reply, {}, 400)
    await stage.begin(*WORDS)
    stage.ask()
    call = await stage.urgent_call()
    await asyncio.sleep(0.1)
    call.reply({}, 400)
    await stage.next_attempt(" end")
    assert text_in((await stage.end())[0]) == TEXT + " end"
    assert stage.content.startswith(b": waiting")
    assert b"}\n\n: waiting" in stage.content


@on_ollama
async def test_a_probe_that_gets_the_slot_of_an_answer_being_paused_has_found_no_spare_one(stage):
    await stage.open(slots="auto")
    await stage.begin(*WORDS, " é")
    stage.may_count.clear()
    stage.may_render.clear()
    stage.ask()
    await asyncio.wait_for(
        stage.probes.get(), 5
    )  # unanswered beside a moving stream: the model queue is full
    await stage.say(*[" word"] * 20)
    second_probe = await asyncio.wait_for(stage.probes.get(), 10)
    stage.may_render.set()
    await asyncio.wait_for(stage.counting.wait(), 5)
    second_probe.reply()
    await asyncio.sleep(0.2)
    assert stage.engine.known_slots() == 1


async def test_text_before_a_tool_call_is_resumed_and_the_call_arrives_once(stage):
    await stage.open()
    await stage.begin(*WORDS, tools=[{}])
    await stage.pause_then(CALL)
    assert stage.attempt.json["tools"] == [{}]
    events, record = await stage.end()
    assert (text_in(events), stage.content.count(b"tool_calls"), record.pauses) == (TEXT, 1, 1)


async def test_a_tool_call_that_begins_during_the_check_is_cut_and_never_seen(stage):
    await stage.open()
    await stage.begin(*WORDS, tools=[{}])
    await stage.ask_and_hold_the_check()
    await stage.say(CALL)
    stage.may_render.set()
    (await stage.urgent_call()).reply({}, 400)
    await stage.next_attempt(" end")
    events, record = await stage.end()
    assert (text_in(events), b"tool_calls" in stage.content, record.pauses) == (TEXT + " end", False, 1)


async def test_thinking_that_has_finished_is_resumed_with_the_text(stage):
    await stage.open()
    await stage.begin({stage.thinking: "Hmm"}, *WORDS)
    await stage.pause_then(" end")
    assert stage.attempt.json["messages"][-1] == {"role": "assistant", "content": TEXT, stage.thinking: "Hmm"}
    events, record = await stage.end()
    assert (text_in(events), record.output_tokens) == (TEXT + " end", len(WORDS) + 2)


async def test_a_template_that_drops_the_thinking_is_not_paused(stage):
    await stage.open()
    stage.shows_thinking = False
    await stage.begin({stage.thinking: "Hmm"}, *WORDS)
    stage.ask()
    await asyncio.wait_for(stage.checking.wait(), 5)
    record = (await stage.end())[1]
    assert (record.pauses, record.unpausable) == (0, "thinking")


async def test_unfinished_thinking_is_cut_only_where_the_parser_allows(stage):
    await stage.open()
    await stage.begin(*({stage.thinking: word} for word in WORDS))
    if not stage.native:
        await stage.pause_then("end")
        assert stage.attempt.json["messages"][-1] == {
            "role": "assistant",
            "content": "",
            stage.thinking: TEXT,
        }
    else:
        stage.ask()
        record = (await stage.end())[1]
        assert (record.pauses, record.unpausable) == (0, "thinking")


@on_llama
async def test_a_check_of_the_thinking_does_not_cover_text_that_begins_during_it(stage):
    await stage.open()
    await stage.begin(*({stage.thinking: word} for word in WORDS))
    await stage.ask_and_hold_the_check()
    await stage.say("Yes")
    stage.may_render.set()
    await eventually(lambda: not stage.is_stopping())
    assert not stage.attempt.hung_up.is_set()


async def test_an_operator_can_cancel_a_paused_answer(stage):
    await stage.open()
    await stage.begin(*WORDS)
    stage.ask()
    await stage.urgent_call()
    snapshots = stage.proxy.headway.dashboard.snapshots
    snapshot = await snapshots.take()
    assert [(each["state"], each["produced_tokens"]) for each in snapshot["waiting"]] == [
        ("paused", len(WORDS))
    ]
    assert [(each["kind"], each["slot"]) for each in snapshot["open_spans"]] == [("pause", 0), ("run", 0)]
    await stage.proxy.admin("/api/v1/requests/long/cancel", "POST")
    assert b"an operator cancelled this request" in (await stage.long).content
    assert ((await stage.record()).outcome, stage.proxy.scheduler.paused_count) == (Outcome.CANCELLED, 0)
    assert [each["kind"] for each in (await snapshots.take())["spans"]] == ["pause"]


@on_ollama
async def test_a_paused_answer_is_explained_by_where_it_began(stage):
    async def why_placed():
        return (await stage.proxy.admin("/api/v1/requests/long")).json()["why_placed"]

    await stage.open()
    await stage.begin(*WORDS)
    stage.ask()
    call = await stage.urgent_call()
    while_paused = await why_placed()
    call.reply({}, 400)
    await stage.next_attempt(" end")
    await stage.end()
    assert while_paused == await why_placed() == ["It went to backend-1: no other backend could have run it."]


@on_ollama
@pytest.mark.parametrize("during", ["checking", "counting"])
async def test_an_operator_can_cancel_an_answer_that_is_being_stopped(stage, during):
    await stage.open()
    await stage.begin(*WORDS, " é")
    (stage.may_render if during == "checking" else stage.may_count).clear()
    stage.ask()
    await asyncio.wait_for(getattr(stage, during).wait(), 5)
    await stage.proxy.admin("/api/v1/requests/long/cancel", "POST")
    (await stage.urgent_call()).reply({}, 400)
    events, record = await stage.result()
    assert "an operator cancelled" in events[-1]["error"]
    await eventually(lambda: stage.proxy.scheduler.is_idle("backend-1"))
    assert [each for each in stage.proxy.records if each.id == "long"] == [record]
