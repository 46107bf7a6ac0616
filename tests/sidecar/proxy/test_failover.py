"""An answer whose backend dies goes on from the same place on another."""

import asyncio
import itertools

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
    cuts,
    events_in,
    text_in,
)
from tests.support.proxy import CHAT, chat, eventually


class Pair(FakeEngine):
    """Two backends. Whichever is asked first sends the answer up to a point, and then has the fault."""

    def __init__(self, kind, path, backends, start):
        super().__init__(kind, only=ASK)
        self.path, self.backends, self._start = path, backends, start
        self.error = b'{"error":"runner died"}\n' if self.native else b'data: {"error":"runner died"}\n\n'

    async def open(self, **settings):
        self.proxy = await self._start(*self.backends, **settings)

    def after(self, tokens):
        return len(b"".join(self.frames()[: tokens + (not self.native)]))

    async def run(self, point, fault="dies", resume=None, headers=None, **fields):
        then = {"says so": "ends", "stops": "ends", None: "hangs"}.get(fault, fault)
        first = cuts(point, then, tail=self.error if fault == "says so" else b"")
        self.reset(first, RESUME_FAULTS.get(resume, self.answer))
        self.proxy.records.clear()
        self.content = (
            await self.proxy.post(chat(ASK, stream=True, **fields), self.path, headers=headers)
        ).content
        return events_in(self.content), await self.proxy.record()

    def limit(self, tokens):
        return {"options": {"num_predict": tokens}} if self.native else {"max_tokens": tokens}


@pytest.fixture(params=[("ollama", "/api/chat"), ("llama.cpp", CHAT)], ids=lambda param: param[0])
async def pair(request, start):
    kind, path = request.param
    async with ScriptedBackend(kind) as one, ScriptedBackend(kind) as other:
        engine = Pair(kind, path, (one, other), start)
        for backend in (one, other):
            backend.probes["/props"] = {"total_slots": 1, "default_generation_settings": {"n_ctx": 4096}}
            backend.probes["/api/ps"] = {"models": [{"name": "m:latest"}]}
            backend.handler = engine
        yield engine


def assert_whole(pair, events, record):
    assert (text_in(events), record.outcome) == (ANSWER, Outcome.COMPLETED)
    assert b"error" not in pair.content
    if not pair.native:
        choices = [event["choices"][0] for event in events if event["choices"]]
        assert len({event["id"] for event in events}) == 1
        assert sum("role" in choice["delta"] for choice in choices) == 1
        assert sum(bool(choice["finish_reason"]) for choice in choices) == 1
        assert pair.content.count(b"[DONE]") == 1


async def test_wherever_it_breaks_the_client_sees_one_whole_answer(pair):
    await pair.open(policy="fifo", retries={"budget": 1})
    ends = list(itertools.accumulate(map(len, pair.frames())))
    for point in sorted([*ends, *(end - 5 for end in ends)]):
        for backend in pair.proxy.headway.fleet.backends.values():
            backend.outlier_detector.answered(asyncio.get_running_loop().time())  # or it would be ejected
        events, record = await pair.run(point)
        assert_whole(pair, events, record)
        finished = point >= pair.after(len(TOKENS) + 1)
        assert len(pair.attempts) - 1 == record.failovers + len(record.retries) == (not finished)
        if not finished:
            assert (record.prompt_tokens, record.output_tokens) == (PROMPT_TOKENS, len(TOKENS))
            assert not pair.attempts[1]["messages"][-1]["content"][-1].isspace()


@pytest.mark.parametrize("fault", ["hangs", "says so", "stops"])
async def test_other_ways_to_die(pair, fault):
    await pair.open(preempt="off", timeouts={"stall_s": 0.2 if fault == "hangs" else 20})
    events, record = await pair.run(pair.after(7), fault, **pair.limit(500))
    if pair.native and fault == "stops":  # as Ollama does by design to an answer that repeats itself
        assert (record.outcome, record.failovers) == (Outcome.COMPLETED, 0)
        return
    assert_whole(pair, events, record)
    assert pair.limit(495).items() <= pair.attempts[1].items()  # the last two tokens are whitespace
    assert 'headway_retries_total{kind="failover"} 1.0' in (await pair.proxy.admin("/metrics")).text


async def test_an_answer_with_no_tokens_left_is_closed_and_not_resumed(pair):
    await pair.open()
    events, record = await pair.run(pair.after(4), **pair.limit(4))
    reason = events[-1]["done_reason"] if pair.native else events[-1]["choices"][0]["finish_reason"]
    assert (text_in(events), reason, len(pair.attempts)) == ("Once upon a time", "length", 1)
    assert (record.outcome, record.capped, record.output_tokens) == (Outcome.COMPLETED, True, 4)


async def test_a_model_that_loads_more_slowly_than_a_probe_may_take_is_waited_for(pair):
    async def load_first(call):
        await asyncio.sleep(0.2 if call.json.get("_debug_render_only") else 0)
        await pair(call)

    await pair.open()
    for server, backend in zip(pair.backends, pair.proxy.fleet.backends.values(), strict=True):
        server.handler, backend.http.timeout = load_first, 0.1
    assert_whole(pair, *await pair.run(pair.after(4)))


async def test_a_lone_backends_broken_stream_is_given_no_ending(pair):
    pair.backends = pair.backends[:1]
    await pair.open()
    events, record = await pair.run(pair.after(4), **pair.limit(4))
    assert ("error" in events[-1], b"[DONE]" in pair.content) == (True, False)
    assert record.outcome is Outcome.BACKEND_FAILED


@pytest.mark.parametrize("obstacle", ["seed", "opted out", "template", "dies again"])
@pytest.mark.parametrize("fault", ["dies", "says so"])
async def test_what_cannot_go_on_ends_with_one_error(pair, obstacle, fault):
    await pair.open()
    pair.closes_turn = obstacle == "template"
    options = {
        "seed": {"seed": 1},
        "opted out": {"headers": {"X-Headway-Preempt": "off"}},
        "dies again": {"resume": "dies"},
    }
    events, record = await pair.run(pair.after(4), fault, **options.get(obstacle, {}))
    assert (text_in(events), len(pair.attempts)) == ("Once upon a time", 1 + (obstacle == "dies again"))
    assert [event for event in events if "error" in event] == events[-1:]
    assert (b"runner died" in pair.content) == (fault == "says so")
    assert record.outcome in (Outcome.BACKEND_FAILED, Outcome.BACKEND_ERROR)


async def test_a_paused_answer_whose_backend_dies_goes_elsewhere(pair):
    await pair.open()
    proxy, urgent = pair.proxy, {"X-Headway-Class": "interactive"}
    proxy.post(chat("1", stream=False), pair.path, headers=urgent)
    elsewhere = await pair.urgent.get()
    long = asyncio.create_task(pair.run(pair.after(3), None, headers={"X-Headway-Class": "batch"}))
    await eventually(lambda: pair.attempts)
    await asyncio.sleep(0.02)
    proxy.post(chat("1", stream=False), pair.path, headers=urgent)
    usurper = await asyncio.wait_for(pair.urgent.get(), 5)
    await next(each for each in pair.backends if usurper.writer in each.writers).stop()
    elsewhere.reply()
    (await asyncio.wait_for(pair.urgent.get(), 5)).reply()

    events, _ = await long
    record = await eventually(lambda: next((each for each in proxy.records if each.pauses), None))
    assert_whole(pair, events, record)
    assert record.failovers == 1
