import asyncio
import itertools
import random

import pytest

from policies.job import Outcome
from tests.support.backend import ScriptedBackend
from tests.support.engine import (
    ANSWER,
    ASK,
    PROMPT_TOKENS,
    RESUME_FAULTS,
    TOKENS,
    FakeEngine,
    events_in,
    stalls,
    text_in,
)
from tests.support.proxy import CHAT, chat, eventually

BATCH, INTERACTIVE = {"X-Headway-Class": "batch"}, {"X-Headway-Class": "interactive"}


class Rig:
    def __init__(self, proxy, engine, path):
        self.proxy, self.engine, self.path = proxy, engine, path

    async def contend(self, stall_at=None, resume=None, headers=BATCH, **fields):
        """Starts a long answer, and an urgent request once it has stalled."""
        engine, proxy = self.engine, self.proxy
        stall = stalls(stall_at or len(b"".join(engine.frames()[:3])), go_on := asyncio.Event())
        engine.reset(stall, RESUME_FAULTS.get(resume, engine.answer))
        proxy.records.clear()
        long = proxy.post(
            chat(ASK, stream=True, **fields), self.path, headers=headers | {"X-Request-Id": "long"}
        )
        await eventually(lambda: engine.attempts)
        await asyncio.sleep(0.005)
        urgent = proxy.post(chat("1", stream=False), self.path, headers=INTERACTIVE)
        await eventually(lambda: proxy.scheduler.waiting_count or not engine.urgent.empty())
        await asyncio.sleep(0.02)
        go_on.set()
        return long, urgent, await asyncio.wait_for(engine.urgent.get(), 10)

    async def long_record(self):
        await eventually(lambda: len(self.proxy.records) == 2)
        assert (self.proxy.scheduler.waiting_count, list(self.proxy.scheduler.running())) == (0, [])
        (record,) = [record for record in self.proxy.records if record.id == "long"]
        return record

    async def run(self, **options):
        long, urgent, call = await self.contend(**options)
        call.reply({}, 400)
        await urgent
        return events_in((await long).content), await self.long_record()


@pytest.fixture(params=[("ollama", "/api/chat"), ("llama.cpp", CHAT)], ids=lambda param: param[0])
async def rig_with(request, start):
    kind, path = request.param
    async with ScriptedBackend(kind) as backend:
        backend.probes["/props"] = {"total_slots": 1, "default_generation_settings": {"n_ctx": 4096}}
        backend.handler = engine = FakeEngine(kind, only=ASK)

        async def build(**settings):
            return Rig(await start(backend, **settings), engine, path)

        yield build


def cut_points(engine):
    """After every frame, and at a seeded place inside each."""
    rng, ends = random.Random(5), list(itertools.accumulate(map(len, engine.frames())))
    return sorted(
        [*ends[:-1], *(rng.randrange(start + 1, end) for start, end in itertools.pairwise([0, *ends]))]
    )


async def test_wherever_it_is_cut_the_client_sees_one_whole_answer(rig_with):
    rig, resumed_from = await rig_with(), set()
    for point in cut_points(rig.engine):
        events, record = await rig.run(stall_at=point)
        assert text_in(events) == ANSWER
        assert (record.outcome, record.prompt_tokens, record.output_tokens) == (
            Outcome.COMPLETED,
            PROMPT_TOKENS,
            len(TOKENS),
        )
        assert record.pauses == len(rig.engine.attempts) - 1
        resumed_from.update(attempt["messages"][-1]["content"] for attempt in rig.engine.attempts[1:])
        if not rig.engine.native:
            choices = [event["choices"][0] for event in events if event["choices"]]
            assert {event["id"] for event in events} == {"attempt-1"}
            assert sum("role" in choice["delta"] for choice in choices) == 1
            assert sum(bool(choice["finish_reason"]) for choice in choices) == 1
    assert len(resumed_from) >= 8
    assert all(ANSWER.startswith(cut_point) and not cut_point[-1].isspace() for cut_point in resumed_from)


@pytest.mark.parametrize("fault", ["refused", "dies", "stops"])
@pytest.mark.slow
async def test_a_resume_that_fails_is_an_error_and_not_a_short_answer(rig_with, fault):
    rig, failures = await rig_with(), 0
    for point in cut_points(rig.engine):
        events, record = await rig.run(stall_at=point, resume=fault)
        if record.pauses:
            failures += 1
            assert text_in(events) == rig.engine.attempts[1]["messages"][-1]["content"]
            assert "error" in events[-1]
            assert record.outcome in (Outcome.BACKEND_ERROR, Outcome.BACKEND_FAILED)
        else:
            assert text_in(events) == ANSWER
    assert failures >= 12


@pytest.mark.slow
async def test_a_client_that_leaves_while_paused_is_never_resumed(rig_with):
    rig, left_paused = await rig_with(), 0
    for point in cut_points(rig.engine):
        long, _, call = await rig.contend(stall_at=point)
        long.cancel()
        await eventually(lambda: rig.proxy.records)
        call.reply({}, 400)
        left_paused += (await rig.long_record()).pauses
        assert len(rig.engine.attempts) == 1
    assert left_paused >= 12


async def test_the_limit_is_lowered_by_what_was_sent(rig_with):
    rig = await rig_with()
    await rig.run(**({"options": {"num_predict": 500}} if rig.engine.native else {"max_tokens": 500}))
    resumed = rig.engine.attempts[1]
    sent = next(n for n in range(len(TOKENS)) if "".join(TOKENS[:n]) == resumed["messages"][-1]["content"])
    assert resumed.get("options", {}).get("num_predict", resumed.get("max_tokens")) == 500 - sent


@pytest.mark.parametrize(
    ("options", "unpausable"),
    [
        ({"tools": [{}], "tool_choice": "required"}, "grammar"),
        ({"response_format": {"type": "json_object"}}, "grammar"),
        ({"options": {"seed": 0}}, "seed"),
        ({"logprobs": True}, "logprobs"),
        ({"n": 2}, "choices"),
        ({"headers": BATCH | {"X-Headway-Preempt": "off"}}, "opted_out"),
    ],
)
async def test_what_is_not_known_to_be_safe_is_left_alone(rig_with, options, unpausable):
    rig = await rig_with()
    events, record = await rig.run(**options)
    assert (text_in(events), record.pauses, record.unpausable) == (ANSWER, 0, unpausable)
    assert (
        f'headway_backend_seconds_total{{pausable="{unpausable}"}}'
        in (await rig.proxy.admin("/metrics")).text
    )


@pytest.mark.parametrize("options", [{"tools": [{}]}, {"temperature": 0}, {"stop": ["never"]}])
async def test_tools_greedy_sampling_and_stop_strings_are_paused(rig_with, options):
    events, record = await (await rig_with()).run(**options)
    assert (text_in(events), record.pauses) == (ANSWER, 1)


async def test_the_operator_can_widen_it_for_a_class_or_turn_it_off(rig_with):
    widened = await rig_with(classes={"batch": {"pause_despite": ["seed"]}})
    assert (await widened.run(seed=1))[1].pauses == 1
    assert (await widened.run(seed=1, headers={}))[1].pauses == 0
    assert (await (await rig_with(preempt="off")).run())[1].unpausable == "off"


async def test_a_template_that_closes_the_turn_is_never_paused(rig_with):
    rig = await rig_with()
    rig.engine.closes_turn = True
    events, record = await rig.run()
    assert (text_in(events), record.pauses, record.unpausable) == (ANSWER, 0, "template")


async def test_a_request_that_spoils_its_own_check_does_not_end_pausing_for_others(rig_with):
    rig = await rig_with()
    rig.engine.closes_turn = True
    assert (await rig.run(reasoning_format="none"))[1].unpausable == "template"
    rig.engine.closes_turn = False
    assert (await rig.run())[1].pauses == 1


async def test_a_silent_batch_request_is_run_again_once_for_an_interactive_one(proxy, backend):
    batch = proxy.post(chat(ASK), headers=BATCH)
    first_try = await backend.next_call()
    proxy.post(chat("1"), headers=INTERACTIVE)
    urgent = await backend.next_call()
    assert urgent.json == chat("1")
    await asyncio.wait_for(first_try.hung_up.wait(), 5)

    urgent.reply({}, 400)
    second_try = await backend.next_call()
    assert second_try.body == first_try.body
    await proxy.enqueue(chat("2"), headers=INTERACTIVE)
    await asyncio.sleep(0.6)
    second_try.reply(b"whole")
    assert (await batch).content == b"whole"
