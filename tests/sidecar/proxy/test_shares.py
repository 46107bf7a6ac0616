"""One caller may use all the connections, the bodies' memory or the queue, but not keep another out."""

import asyncio
import collections

import pytest

from tests.support.proxy import CHAT, chat, eventually, status_and_body, wire

TENANTS = [
    {"name": "flooder", "keys": ["flooder"]},
    {"name": "gateway", "keys": [{"key": "gateway", "delegate": True}]},
    {"name": "other", "keys": ["other"]},
    {"name": "weighty", "weight": 100},
]
PADDED = chat("x" * 900)  # ten of them fill 10,000 bytes
QUEUES = pytest.mark.parametrize("queue", [{"max_requests": 9}, {"max_bytes": 10_000}])


def headers(key=None, name=None):
    given = {"X-Api-Key": key, "X-Headway-Tenant": name, "Connection": "close"}
    return "".join(f"{field}: {value}\r\n" for field, value in given.items() if value)


class Clients:
    def __init__(self, proxy):
        self.proxy, self.writers = proxy, []

    async def connect(self, data, address="127.0.0.1"):
        port = self.proxy.http.base_url.port
        reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(address, 0))
        self.writers.append(writer)
        writer.write(data)
        return reader

    async def send(self, key=None, name=None, address="127.0.0.1", body=PADDED):
        """Returns once the request runs, waits or is refused."""
        headway = self.proxy.headway
        before = set(headway.tracker.in_flight)
        reply = asyncio.ensure_future(
            (await self.connect(wire(body, headers=headers(key, name)), address)).read()
        )
        await eventually(lambda: reply.done() or headway.tracker.in_flight.keys() - before)
        await asyncio.sleep(0.01)  # for whoever made way
        return reply

    def waiting(self):
        return collections.Counter(job.tenant for job in self.proxy.scheduler.waiting_and_paused()[0])


@pytest.fixture
async def clients(start):
    made = []

    async def start_with(**settings):
        made.append(Clients(await start(**settings)))
        return made[-1]

    yield start_with
    for each in made:
        for writer in each.writers:
            writer.transport.abort()


@pytest.fixture
def few_files(monkeypatch):
    """Room for 16 connections, or 25 that wait."""
    monkeypatch.setattr("sidecar.app.allow_many_connections", lambda: 128)


def statuses(replies):
    return [status_and_body(each.result())[0] if each.done() else None for each in replies]


@QUEUES
@pytest.mark.parametrize("named_by", ["header", "body", "listed"])
async def test_a_gateway_may_fill_the_queue_but_its_names_make_one_share(clients, queue, named_by):
    callers = await clients(tenants=TENANTS, queue=queue)
    flood = [
        await callers.send("gateway", body=PADDED | {"user": f"{number}"})
        if named_by == "body"
        else await callers.send("gateway", "weighty" if named_by == "listed" else f"{number}")
        for number in range(10)
    ]
    assert statuses(flood) == [None] * 10
    others = [await callers.send("other") for _ in range(8)]
    assert statuses(others)[:4] == [None] * 4 and statuses(others)[5:] == [429] * 3
    assert statuses(flood)[0] is None and statuses(flood).count(429) == callers.waiting()["other"]


@QUEUES
async def test_without_keys_made_up_names_make_one_share_for_their_address(clients, queue):
    callers = await clients(queue=queue)
    flood = [await callers.send(name=f"{number}") for number in range(10)]
    others = [await callers.send(address="127.0.0.2") for _ in range(4)]
    assert statuses(others) == [None] * 4
    assert statuses(flood).count(429) == 4


@QUEUES
async def test_one_of_a_gateways_people_cannot_keep_the_others_out(clients, queue):
    callers = await clients(tenants=TENANTS, queue=queue)
    flood = [await callers.send("gateway", "greedy") for _ in range(10)]
    assert statuses([await callers.send("gateway", "modest")]) == [None]
    assert statuses(flood) == [None] * 9 + [429]


@pytest.mark.parametrize("path", [CHAT, "/api/show"])
async def test_unfinished_uploads_give_up_their_room_at_once(clients, backend, path):
    backends = [{"url": backend.url}] * 2  # with one, an unqueued body would be streamed
    callers = await clients(tenants=TENANTS, queue={"max_bytes": 10_000}, backends=backends)
    budget, upload = (
        callers.proxy.headway.budget,
        wire(chat("x" * 3200), path, headers("flooder"))[:-1],
    )
    uploads = []
    for count in range(1, 4):
        uploads.append(await callers.connect(upload))
        await eventually(lambda count=count: budget.held_bytes > 3200 * count)
    await callers.send("other")
    assert b"x" * 900 in (await backend.next_call()).body
    assert status_and_body(await uploads[-1].read())[0] == 429
    assert 6400 + 900 < budget.held_bytes < 8000


async def test_memory_is_never_taken_from_a_running_answer(clients, backend):
    callers = await clients(tenants=TENANTS, queue={"max_bytes": 10_000}, slots=10)
    flood = [await callers.send("flooder") for _ in range(10)]
    assert statuses([await callers.send("other")]) == [429]
    for _ in flood:
        (await backend.next_call()).reply()
    await asyncio.wait(flood)
    assert statuses(flood) == [200] * 10


@pytest.mark.usefixtures("few_files")
@pytest.mark.parametrize("key", ["flooder", "gateway"])
async def test_connections_are_taken_from_the_newest_waiters_of_the_largest_holder(clients, backend, key):
    callers = await clients(tenants=TENANTS)
    flood = [await callers.send(key, f"{number}" if key == "gateway" else None) for number in range(28)]
    admitted = statuses(flood).count(None)
    assert 16 < admitted < 28
    others = [await callers.send("other") for _ in range(5)]
    assert statuses(others) == [None] * 5
    assert statuses(flood).count(None) == admitted - 5 and set(statuses(flood)) == {None, 503}
    if key == "flooder":
        assert statuses(flood)[: admitted - 5] == [None] * (admitted - 5)
    assert statuses([await callers.send(key, "0" if key == "gateway" else None)]) == [503]
    for _ in range(admitted):
        (await backend.next_call()).reply()
    await asyncio.wait([*others, flood[0]])
    assert statuses([*others, flood[0]]) == [200] * 6


@pytest.mark.usefixtures("few_files")
@pytest.mark.parametrize("sent", [b"", b"POST /", wire(headers="X-Api-Key: wrong\r\n")[:-1]])
async def test_connections_with_no_key_cannot_keep_a_tenant_out(clients, backend, sent):
    callers = await clients(tenants=TENANTS)
    for _ in range(40):
        await callers.connect(sent)
    early = await callers.connect(b"", "127.0.0.2")  # its request comes only after more of the flood
    writer = callers.writers[-1]
    for _ in range(40):
        await callers.connect(sent)
    writer.write(wire(headers=headers("other")))
    same_address = await callers.send("other")
    for _ in range(2):
        (await backend.next_call()).reply()
    assert [status_and_body(await each)[0] for each in (early.read(), same_address)] == [200, 200]


@pytest.mark.usefixtures("few_files")
async def test_a_connection_is_never_taken_from_a_running_answer(clients, backend):
    callers = await clients(tenants=TENANTS, slots=100)
    flood = [await callers.send("flooder") for _ in range(16)]
    assert statuses([await callers.send("other")]) == [503]
    for _ in flood:
        (await backend.next_call()).reply()
    await asyncio.wait(flood)
    assert statuses(flood) == [200] * 16


async def test_calls_that_do_not_queue_give_up_their_connections_too(few_files, clients, backend):
    callers = await clients(tenants=TENANTS)
    for _ in range(16):
        await callers.connect(wire(path="/tokenize", headers=headers("flooder")))
        await backend.next_call()
    await callers.connect(wire(headers=headers("other")))
    assert (await backend.next_call()).target == CHAT
