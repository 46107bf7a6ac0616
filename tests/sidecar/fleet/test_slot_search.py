"""Beside short answers, Ollama's slots are found with real requests, so that no probe evicts a prompt."""

import pytest

from sidecar.fleet.timings import FleetTimings
from tests.sidecar.fleet.slotted import MODEL, Ollama, ask, proxy_for, slots
from tests.support.proxy import chat, eventually


def send_short(proxy, count, stream):
    for _ in range(count):
        proxy.post(ask("1", stream), "/api/chat")


def known_slots(proxy):
    return proxy.fleet.backends["backend-1"].engine.known_slots()


def is_found_full(proxy):
    return not proxy.scheduler.backend("backend-1").capacity.may_have_more_slots(MODEL)


@pytest.mark.parametrize("stream", [True, False])
async def test_every_slot_is_found(ollama, stream):
    ollama.handler = engine = Ollama(3)
    async with proxy_for(ollama) as proxy:
        send_short(proxy, 6, stream)
        await eventually(lambda: len(engine.running) == 3)
        # Unstreamed, the last one shows only once an answer ends.
        await eventually(lambda: known_slots(proxy) == (3 if stream else 2))
        assert bool(engine.probes) is not stream


@pytest.mark.parametrize("stream", [True, False])
async def test_slots_are_found_beside_tool_calls_that_are_written_in_silence(ollama, stream):
    ollama.handler = engine = Ollama(3)
    async with proxy_for(ollama) as proxy:
        for _ in range(6):
            proxy.post(chat("1", stream=stream, tools=[{}]), "/api/chat")
        await eventually(lambda: len(engine.running) == 3 and known_slots(proxy) == 2)


async def test_a_trial_of_a_full_server_ends_with_no_probe_sent(ollama):
    ollama.handler = engine = Ollama(1)
    async with proxy_for(ollama, FleetTimings(slot_probe_s=0.3)) as proxy:
        send_short(proxy, 4, stream=True)
        await eventually(lambda: engine.waiting and is_found_full(proxy) and slots(proxy) == 1)
        assert (len(engine.running), known_slots(proxy), engine.probes) == (1, 1, [])
        assert len(engine.waiting) == 1


async def test_a_probe_queues_behind_a_real_request_and_is_withdrawn_before_its_turn(ollama):
    ollama.handler = engine = Ollama(1)
    async with proxy_for(ollama) as proxy:
        send_short(proxy, 4, stream=False)
        await eventually(lambda: engine.probes)
        assert len(engine.waiting) == 1
        engine.finish()
        await eventually(lambda: is_found_full(proxy))
        await engine.probes[0].hung_up.wait()
        assert known_slots(proxy) == 1


async def test_a_probe_that_one_answers_end_lets_in_shows_a_slot(ollama):
    ollama.handler = engine = Ollama(2)
    async with proxy_for(ollama) as proxy:
        send_short(proxy, 6, stream=False)
        for count in (1, 2):
            await eventually(lambda: len(engine.probes) == count)  # noqa: B023
            ending = engine.running.pop(0)
            engine.probes[-1].reply()
            ending.reply({"done": True})
        await eventually(lambda: known_slots(proxy) == 2)
