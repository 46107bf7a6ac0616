"""Replicas in the test's own loop, on a real Redis, before a backend that answers when told to."""

import asyncio

from sidecar.cluster.exchange import Timings
from tests.support.proxy import chat, eventually


async def settled(*proxies):
    """Until each has told Redis what it wants."""
    await asyncio.sleep(0.1)
    await eventually(lambda: all(each.headway.cluster.problem is None for each in proxies))


def text_of(call):
    return call.json["messages"][0]["content"]


async def test_a_freed_slot_goes_to_the_best_request_on_any_replica(replicas, backend):
    one, other = await replicas()
    one.post(chat("1 holder"))
    call = await backend.next_call()
    await one.enqueue(chat("900"))
    await other.enqueue(chat("500"))
    await one.enqueue(chat("5"))
    await other.enqueue(chat("2000"), headers={"X-Headway-Class": "interactive"})
    order = []
    for _ in range(4):
        await settled(one, other)
        assert backend.calls.empty()
        call.reply()
        order.append(text_of(call := await backend.next_call()))
    assert order == ["2000", "5", "500", "900"]


async def test_a_request_that_does_not_wait_takes_two_round_trips(replicas, backend):
    (proxy,) = await replicas(1, other_tenants={"max_running": 5, "requests_per_minute": 600})
    await settled(proxy)
    link, began_s = proxy.headway.cluster.link, asyncio.get_running_loop().time()
    before = link.round_trips
    for _ in range(20):
        answer = proxy.post()
        (await backend.next_call()).reply()
        await answer
        await asyncio.sleep(0.005)
    renewals = int(asyncio.get_running_loop().time() - began_s) + 1
    assert 20 < link.round_trips - before <= 2 * 20 + renewals


async def test_a_tenants_limit_holds_across_replicas_and_blocks_nobody_else(replicas, backend):
    one, other = await replicas(slots=4, tenants=[{"name": "etl", "max_running": 1}])
    etl = {"X-Headway-Tenant": "etl"}
    one.post(chat("1"), headers=etl)
    first = await backend.next_call()
    await other.enqueue(chat("2"), headers=etl)
    other.post(chat("300"))
    assert text_of(await backend.next_call()) == "300"
    await settled(one, other)
    assert backend.calls.empty()
    first.reply()
    assert text_of(await backend.next_call()) == "2"


async def test_a_lease_is_not_wasted_behind_a_tenant_that_turns_out_full(replicas, backend, monkeypatch):
    one, other = await replicas(
        slots=2, cluster_timings=Timings(mute_s=60), tenants=[{"name": "etl", "max_running": 1}]
    )
    etl = {"X-Headway-Tenant": "etl", "X-Headway-Class": "interactive"}
    one.post(chat("1"), headers=etl)
    await backend.next_call()
    with monkeypatch.context() as until_both_wait:
        until_both_wait.setattr(other.headway.cluster.allocator, "bids", lambda *_: [])
        await other.enqueue(chat("2"), headers=etl)
        await other.enqueue(chat("300"))
    assert text_of(await backend.next_call()) == "300"


async def test_a_replica_that_has_used_a_grant_keeps_its_other_bids(replicas, backend):
    holder, other = await replicas(slots=2, cluster_timings=Timings(lease_s=60, renewal_s=60))
    for _ in range(2):
        holder.post()
    calls = [await backend.next_call() for _ in range(2)]
    await other.enqueue(chat("1"), headers={"X-Headway-Class": "interactive"})
    await other.enqueue(chat("2000"))
    await settled(holder, other)
    calls[0].reply()
    assert text_of(await backend.next_call()) == "1"
    await asyncio.sleep(0.3)  # for longer than a grant may go unclaimed
    calls[1].reply()
    assert text_of(await backend.next_call()) == "2000"


async def test_a_rate_limit_is_not_multiplied(replicas, backend):
    async def answer(call):
        call.reply()

    backend.handler = answer
    proxies = await replicas(3, other_tenants={"requests_per_minute": 4})
    statuses = []
    for proxy in proxies * 3:
        statuses.append((await proxy.post()).status_code)
        await settled()
    assert statuses == [200] * 4 + [429] * 5


async def test_slots_that_come_free_together_all_go_to_the_best_replica(replicas, backend):
    holder, best, other = await replicas(3, slots=2)
    for _ in range(2):
        holder.post()
    calls = [await backend.next_call() for _ in range(2)]
    await other.enqueue(chat("900"))
    for _ in range(2):
        await best.enqueue(chat("5"))
    await settled(best, other)
    for call in calls:
        call.reply()
    assert [text_of(await backend.next_call()) for _ in calls] == ["5", "5"]
