"""Work that is put off to save time is still done, and a request leaves nothing behind."""

import asyncio
import gc

from sidecar.http.write_coalescer import WriteCoalescer
from sidecar.proxy.attempt import Attempt
from sidecar.proxy.bodies import Body
from sidecar.proxy.records import Records
from sidecar.proxy.request import Request
from tests.support.proxy import chat, eventually, wire


async def test_a_turns_first_write_is_made_at_once_and_the_rest_before_what_follows():
    coalescer, written = WriteCoalescer(), []
    for data in (b"a", b"b", b"c"):
        coalescer.send(written.append, data)
    asyncio.get_running_loop().call_soon(written.append, b"close")
    assert written == [b"a"]
    await asyncio.sleep(0)
    coalescer.send(written.append, b"d")
    assert written == [b"a", b"b", b"c", b"close", b"d"]


async def test_records_arrive_unasked_and_in_order_though_one_reader_fails(caplog):
    read = []
    records = Records()
    records.readers += [lambda record: 1 / record, read.append]
    for number in (1, 0, 0, 2):
        records.add(number)
    assert await eventually(lambda: read) == [1, 0, 0, 2]
    assert caplog.text.count("could not be counted") == 1


async def test_a_scrape_counts_the_request_that_has_just_ended(proxy, backend):
    proxy.headway.records.delay_s = 60
    response = proxy.post()
    (await backend.next_call()).reply()
    await response
    assert 'outcome="completed",tenant="127.0.0.1"} 1.0' in (await proxy.admin("/metrics")).text


async def test_a_request_that_comes_with_its_clients_leaving_has_one_record(proxy):
    _, writer = await proxy.connect(wire())
    writer.write_eof()
    assert (await proxy.record()).outcome == "cancelled"
    assert (len(proxy.records), proxy.scheduler.running_count) == (1, 0)


async def test_a_finished_request_is_freed_without_the_collector(proxy, backend):
    def parts():
        return sum(isinstance(each, Request | Attempt | Body) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = parts()
        for body in (chat(), chat(stream=True)):
            response = proxy.post(body)
            call = await backend.next_call()
            assert parts() > before
            call.reply()
            await response
        await eventually(lambda: parts() <= before, 2)
    finally:
        gc.enable()


async def test_waiting_requests_keep_their_own_headers(proxy, backend):
    proxy.post()
    running = await backend.next_call()
    for name in ("a", "b"):
        await proxy.enqueue(headers=[("X-Same", "1"), ("x-own", name), ("X-Same", "2")])
    for name in ("a", "b"):
        running.reply()
        running = await backend.next_call()
        sent = [header for header in running.headers if header[0].lower().startswith("x-")]
        assert sent == [("X-Same", "1"), ("x-own", name), ("X-Same", "2")]
