"""A replica or Redis fails."""

import asyncio
import signal
import time

import pytest

from sidecar.cluster import names
from sidecar.cluster.exchange import Timings
from testbed.servers import Headway
from tests.sidecar.cluster.waits import have_called
from tests.support.load import flawless_load
from tests.support.proxy import CHAT, chat, eventually


async def together(proxies):
    clusters = [each.headway.cluster for each in proxies]
    await eventually(
        lambda: all(not each.problem and each.exchange.replicas == len(proxies) for each in clusters)
    )


async def alone(proxies):
    await eventually(lambda: all(each.headway.cluster.problem for each in proxies))


async def test_a_killed_replicas_slots_return(replicas, redis, backend):
    (survivor,) = await replicas(1, slots=2)
    doomed = Headway(backend.url, config={"redis": redis.url, "slots": 2, "gpu": "off", "learning": False})
    await asyncio.to_thread(doomed.__enter__)
    try:
        cut = [survivor.post(path=doomed.url + CHAT) for _ in range(3)]  # the third leaves a bid behind
        for _ in range(2):
            await backend.next_call()
        answers = [await survivor.enqueue() for _ in range(2)]
        await asyncio.sleep(0.2)
        assert backend.calls.empty()
        killed_s = time.monotonic()
        doomed.kill()
        calls = [await backend.next_call() for _ in answers]
        assert time.monotonic() - killed_s < 10
    finally:
        doomed.__exit__()
    for call in calls:
        call.reply()
    assert [(await each).status_code for each in answers] == [200, 200]
    await asyncio.gather(*cut, return_exceptions=True)


async def test_a_silent_replica_takes_one_slot_however_many_classes_wait_on_it(
    replicas, backend, monkeypatch
):
    survivor, silent = await replicas(slots=2, cluster_timings=Timings(lease_s=60))
    for _ in range(2):
        survivor.post()
    calls = [await backend.next_call() for _ in range(2)]
    for name in ("interactive", "standard"):
        await silent.enqueue(headers={"X-Headway-Class": name})
    await survivor.enqueue(chat("5000"), headers={"X-Headway-Class": "batch"})
    await have_called(survivor, silent)
    monkeypatch.setattr(silent.headway.cluster.exchange, "message", lambda now_s, renewal: None)
    calls[0].reply()
    await survivor.record()
    await have_called(survivor)
    await have_called(survivor)  # the silent one's grant is by now a second old
    calls[1].reply()
    assert (await backend.next_call()).json == chat("5000")


async def test_no_request_fails_whatever_happens_to_redis(replicas, redis, backend):
    await together(proxies := await replicas(3, slots=4))

    async def expect_peak(count):
        await load.serve(30)  # what began under the last limit ends
        load.peak = 0
        await load.serve(30)
        await eventually(lambda: load.peak >= count)
        assert load.peak == count

    async with flawless_load(backend) as load:
        for proxy in proxies:
            load.add(proxy, "a", tokens=30)
        await expect_peak(4)
        with redis.client() as client:
            for _ in range(3):
                client.flushall()
                client.script_flush()
                await load.serve(10)
        assert load.peak == 4

        redis.send_signal(signal.SIGSTOP)
        try:
            await alone(proxies)
            await expect_peak(3 * 2)
        finally:
            redis.send_signal(signal.SIGCONT)
        await together(proxies)
        await expect_peak(4)

        redis.kill()
        await alone(proxies)
        await expect_peak(3 * 2)
        await asyncio.to_thread(redis.start)
        await together(proxies)
        await expect_peak(4)


async def test_a_flush_does_not_free_slots_that_are_held(replicas, redis, backend):
    await together(proxies := await replicas())
    proxies[0].post()
    call = await backend.next_call()
    with redis.client() as client:
        client.flushall()
    await proxies[1].enqueue()
    await asyncio.sleep(0.2)
    assert backend.calls.empty()
    call.reply()
    await backend.next_call()


async def test_a_sidecar_keeps_all_of_its_own_backend_when_alone(replicas, redis, serve, monkeypatch):
    backends, proxies = [await serve(), await serve()], []
    for backend in backends:
        monkeypatch.setattr(names, "machine", lambda port=backend.port: str(port))
        proxies += await replicas(1, backend, slots=2)
    monkeypatch.undo()
    names._pool_name.cache_clear()
    await together(proxies)
    redis.kill()
    for _ in range(2):
        proxies[0].post(chat())
        await backends[0].next_call()
    assert proxies[0].headway.cluster.problem


@pytest.mark.parametrize("trouble", ["absent", "garbled"])
async def test_a_replica_starts_and_serves_without_a_usable_redis(replicas, redis, backend, trouble):
    if trouble == "absent":
        redis.kill()
    else:
        with redis.client() as client:
            client.hset("{headway}:v1:replicas", "other", "not JSON")
    (proxy,) = await replicas(1)
    answer = proxy.post()
    (await backend.next_call()).reply()
    assert (await answer).status_code == 200
    assert proxy.headway.cluster.problem
