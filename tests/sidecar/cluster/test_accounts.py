"""A replica's copy of the shared accounts, against the ones in a real Redis."""

import asyncio

import orjson
import pytest

from policies import events
from policies.ordering import Fair, Fifo
from tests.sidecar.cluster.test_order import settled, text_of
from tests.support.proxy import chat, eventually

ODD_NAMES = ["1", "a:b", 'say "\\u0000"', "{tag} %s", "名前🙂".encode(), b"\xff\xed\xa0\x80", "x" * 999]


def tenant(name):
    return {"X-Headway-Tenant": name}


@pytest.fixture
async def busy(replicas, redis, backend):
    """The second replica has the only slot, and a long request behind it. Tenant `debtor` owes an hour."""
    one, other = await replicas()
    other.post(chat("1"), headers=tenant("holder"))
    call = await backend.next_call()
    await other.enqueue(chat("900"), headers=tenant("rival"))
    with redis.client() as client:
        (key,) = await eventually(lambda: client.keys("*:spent:*:holder"))
        client.set(key.replace(b"holder", b"debtor"), 3600, ex=600)
    return one, other, call


async def test_a_debtor_does_not_hide_a_newcomer_on_its_replica(busy, backend):
    one, other, call = busy
    for _ in range(2):
        await one.enqueue(chat("1"), headers=tenant("debtor"))
    await settled(one, other)
    await one.enqueue(chat("50"), headers=tenant("newcomer"))
    await settled(one, other)
    call.reply()
    assert text_of(await backend.next_call()) == "50"


async def test_news_that_a_reply_has_overtaken_forgives_no_debt(busy, redis):
    one, other, _ = busy
    with redis.client() as client:
        (level,), (holder,) = client.keys("*:level:*"), client.keys("*:spent:*:holder")
        client.set(level, 10, ex=600)
        await one.enqueue(chat("1"), headers=tenant("debtor"))
        await one.enqueue(chat("50"), headers=tenant("holder"))
        await settled(one, other)
        link = one.headway.cluster.link
        name, before = holder.decode().removeprefix(link.prefix), link.round_trips
        late = {"from": "other", "at_s": client.time()[0] - 1, "balances": {name: [1, 9]}}
        client.publish(f"{link.prefix}news", orjson.dumps(late))
    await settled(one)
    assert link.round_trips - before <= 1  # a renewal


async def test_news_of_a_class_that_a_later_release_has_does_not_hide_the_rest(replicas):
    (proxy,) = await replicas(1)
    cluster = proxy.headway.cluster
    floors = [["m", name, 1.0, False, 0.0] for name in ("unheard of", "agent")]
    cluster.exchange.hear({"floors": floors}, 0.0)
    assert [service_class for _, service_class in cluster.allocator.floors.accounts] == ["agent"]


async def test_waiting_tenants_make_no_calls_while_nothing_changes(busy, redis, backend):
    one, other, call = busy
    names = ["debtor", *ODD_NAMES, *(f"tenant {number}" for number in range(20))]
    answers = [await one.enqueue(chat("5"), headers=tenant(name)) for name in names]
    links, config = [each.headway.cluster.link for each in (one, other)], one.scheduler.policy.config
    send = one.headway.dispatcher.send
    with redis.client() as client:
        for upset in (
            lambda: client.delete(*client.keys("*:spent:*"), *client.keys("*:level:*")),  # as if expired
            client.flushall,
            lambda: send(events.SetPolicy(Fifo(config))),
            lambda: send(events.SetPolicy(Fair(config))),
        ):
            upset()
            for proxy in (one, other):  # so that both call before their renewal
                client.publish(f"{links[0].prefix}wake:{proxy.headway.cluster.link.replica}", "")
            await settled(one, other)
            before = sum(link.round_trips for link in links)
            await asyncio.sleep(0.15)
            assert sum(link.round_trips for link in links) - before <= 4

    async def answer(call):
        call.reply()

    backend.handler = answer
    call.reply()
    assert {(await each).status_code for each in answers} == {200}
    assert not one.headway.cluster.problem


async def test_a_lease_that_a_debtor_wins_is_not_wasted(replicas, redis, backend):
    """Two tenants with limits arrive together, and there is room for both."""
    (proxy,) = await replicas(1, slots=3, other_tenants={"max_running": 5})
    answer = proxy.post(headers=tenant("debtor"))
    (await backend.next_call()).reply()
    await answer
    await settled(proxy)
    link, grants = proxy.headway.cluster.link, []
    exchange = link.exchange

    async def exchange_when_both_wait(message):
        if message["bids"] and not grants:
            await eventually(lambda: proxy.scheduler.waiting_count == 2)
        reply = await exchange(message)
        grants.extend(reply["grants"])
        return reply

    link.exchange = exchange_when_both_wait
    await proxy.enqueue(chat("1"), headers=tenant("debtor"))
    proxy.post(chat("500"), headers=tenant("newcomer"))
    for _ in range(2):
        await backend.next_call()
    assert [grant["tenant"] for grant in grants] == ["debtor", "newcomer"]
