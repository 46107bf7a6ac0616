"""Batch work with a floor of 20%, beside interactive work that would take both slots."""

import pytest

from policies.queue_key import DEFAULT_QUEUE
from tests.sidecar.cluster.waits import have_called
from tests.support.load import flawless_load
from tests.support.proxy import chat, eventually

INTERACTIVE, BATCH = ({"X-Headway-Class": name} for name in ("interactive", "batch"))
CHAT = {"tenant": "chat", "service_class": "interactive", "clients": 6}
APP = {"tenant": "app", "service_class": "standard"}
ETL = {"tenant": "etl", "service_class": "batch"}
TOO_SHORT, TOO_LONG = ETL | {"forecast_tokens": 4}, ETL | {"forecast_tokens": 60}
LAYOUTS = {  # what each replica gets
    "forecast too short": [[CHAT], [TOO_SHORT], [TOO_SHORT]],
    "forecast too long": [[CHAT], [TOO_LONG], [TOO_LONG]],
    "interactive on all": [[CHAT, ETL], [CHAT], [CHAT]],
    "batch on all": [[CHAT, ETL | {"tokens": 60, "clients": 1}], [TOO_SHORT], [ETL]],
    "behind a third class": [[CHAT], [APP, ETL]],
}


async def with_a_lower_limit_for_batch(replicas, slots):
    """The second replica bids for one slot only, as a batching engine's headroom would make it."""
    return [(await replicas(1, slots=each, classes={"batch": {"floor": 0.5}}))[0] for each in (slots, 1)]


async def has_earned_a_turn(proxy):
    await eventually(lambda: any(bid.on_floor for bid in proxy.headway.cluster.exchange.told.bids))
    await have_called(proxy)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
async def test_it_gets_one_floor(replicas, backend, layout):
    proxies = await replicas(len(layout), slots=2, classes={"batch": {"floor": 0.2}})
    async with flawless_load(backend) as load:  # so that no request is sized before speeds are known
        for proxy in proxies:
            load.add(proxy, "early", clients=1)
        await eventually(lambda: all(len(proxy.records) >= 5 for proxy in proxies))
    async with flawless_load(backend) as load:
        for proxy, loads in zip(proxies, layout, strict=True):
            for each in loads:
                load.add(proxy, **each)
        await load.serve(20)
        shares = await load.shares(500)
    assert 0.14 <= shares["etl"] <= 0.27  # a late stall can leave a debt unpaid


@pytest.mark.parametrize("passes", [True, False], ids=["passing a higher class", "passing nobody"])
async def test_a_turn_is_owed_only_for_passing_and_until_nothing_waits(replicas, backend, passes):
    holder, batch = await replicas(classes={"batch": {"floor": 0.5}})
    holder.post()
    first = await backend.next_call()
    await holder.enqueue(chat("5000"))
    await batch.enqueue(chat("1"), headers=BATCH)
    await have_called(holder, batch)
    first.reply()
    call = await backend.next_call()  # for which the batch class is paid
    if passes:
        await holder.enqueue(headers=INTERACTIVE)
    await has_earned_a_turn(batch)
    await have_called(holder)
    call.reply()
    call = await backend.next_call()
    assert call.json == chat("1")
    assert bool(batch.headway.cluster.allocator.on_floor) is passes
    call.reply()
    await batch.record()
    await eventually(lambda: not batch.headway.cluster.allocator.floors.accounts)


async def test_an_engine_that_keeps_a_place_for_interactive_work_drains_for_a_turn(replicas, backend):
    holder, batch = await with_a_lower_limit_for_batch(replicas, 2)
    for _ in range(2):
        holder.post(headers=INTERACTIVE)
    first, second = [await backend.next_call() for _ in range(2)]
    for _ in range(3):
        await holder.enqueue(chat("5000"), headers=INTERACTIVE)
    await batch.enqueue(chat("1"), headers=BATCH)
    await have_called(holder, batch)
    first.reply()
    third = await backend.next_call()  # for which the batch class is paid
    await have_called(holder, batch)
    second.reply()
    await have_called(holder, batch)
    assert backend.calls.empty()
    third.reply()
    assert chat("1") in [(await backend.next_call()).json for _ in range(2)]


async def test_a_limit_far_below_the_number_running_drains_nothing(replicas, backend):
    holder, batch = await with_a_lower_limit_for_batch(replicas, 5)
    for _ in range(5):
        holder.post(headers=INTERACTIVE)
    calls = [await backend.next_call() for _ in range(5)]
    for _ in range(3):
        await holder.enqueue(chat("5000"), headers=INTERACTIVE)
    await batch.enqueue(chat("1"), headers=BATCH)
    await have_called(holder, batch)
    calls[0].reply()
    await backend.next_call()  # for which the batch class is paid
    await has_earned_a_turn(batch)
    calls[1].reply()
    assert (await backend.next_call()).json == chat("5000")


async def test_a_turn_is_paid_from_the_longest_wait_on_any_replica(replicas, backend):
    holder, early, late = await replicas(3, classes={"batch": {"floor": 0.5}})
    holder.post(headers=INTERACTIVE)
    call = await backend.next_call()
    for _ in range(2):
        await holder.enqueue(chat("5000"), headers=INTERACTIVE)
    await early.enqueue(chat("1000"), headers=BATCH)
    await have_called(holder, early)
    call.reply()
    call = await backend.next_call()  # for which the batch class is paid
    await has_earned_a_turn(early)
    await late.enqueue(chat("1"), headers=BATCH)
    await have_called(holder, early, late)
    call.reply()
    assert (await backend.next_call()).json == chat("1")
    await have_called(holder, early, late)
    assert late.headway.cluster.allocator.floors.accounts[DEFAULT_QUEUE, "batch"].balance_s > 0
