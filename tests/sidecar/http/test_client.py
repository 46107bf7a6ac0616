import asyncio
import contextlib
import math
import socket
import time
from dataclasses import replace

import pytest

from sidecar.app import run
from sidecar.http.client import Client
from sidecar.http.origin import Origin
from sidecar.http.upstream import UpstreamError, UpstreamLimits, UpstreamTimeout
from tests.support.backend import ScriptedBackend

EMPTY_POST = b"POST", b"/", [(b"Content-Length", b"0")], b""


class Discard:
    def __getattr__(self, _):
        return lambda *_: None


def client_of(port):
    return Client(Origin("127.0.0.1", port, False, ""), None, UpstreamLimits(30, 30, 30))


def post(client):
    return asyncio.create_task(client.request(*EMPTY_POST, Discard(), may_run_twice=True))


@pytest.mark.parametrize("run_loop", [asyncio.run, run])
@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-server\r\n"])
def test_a_server_that_hangs_up_before_we_send_is_an_error_not_a_hang(run_loop, greeting):
    """A port forward does this when the server behind it is down."""

    async def scenario(listener):
        request = post(client_of(listener.getsockname()[1]))
        async with asyncio.timeout(5):
            while not request.done():
                with contextlib.suppress(BlockingIOError), listener.accept()[0] as accepted:
                    accepted.send(greeting)
                await asyncio.sleep(0)
        assert isinstance(request.exception(), UpstreamError)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        run_loop(scenario(listener))


@pytest.fixture
async def kept_alive():
    async with ScriptedBackend() as backend:
        client = client_of(backend.port)
        first = post(client)
        (await backend.next_call()).reply()
        await first
        yield backend, client
        client.close()


async def test_a_request_that_meets_a_closing_connection_is_sent_again(kept_alive):
    backend, client = kept_alive
    client.limits = replace(client.limits, stale_within_s=60)
    request = post(client)
    (await backend.next_call()).die()
    again = await backend.next_call()
    again.reply()
    await request
    assert again.connection == 2


async def test_a_request_that_the_server_worked_on_is_not_sent_again(kept_alive):
    backend, client = kept_alive
    client.limits = replace(client.limits, stale_within_s=0.01)
    request = post(client)
    call = await backend.next_call()
    await asyncio.sleep(0.05)
    call.die()
    with pytest.raises(UpstreamError, match="without answering"):
        await asyncio.wait_for(request, 5)
    assert backend.calls.empty()


async def test_a_request_that_may_run_only_once_has_a_connection_to_itself(kept_alive):
    backend, client = kept_alive
    client.limits = replace(client.limits, idle_s=60)
    request = asyncio.create_task(client.request(*EMPTY_POST, Discard()))
    (call := await backend.next_call()).reply()
    await request
    await asyncio.wait_for(call.hung_up.wait(), 10)
    assert call.connection == 2


async def test_an_idle_timeout_does_not_end_the_request_that_took_the_connection(backend):
    client = client_of(backend.port)
    client.limits = replace(client.limits, idle_s=0.002)

    async def post_twice():
        await client.request(*EMPTY_POST, Discard(), may_run_twice=True)
        time.sleep(0.01)  # the rest of a busy turn
        await client.request(*EMPTY_POST, Discard(), may_run_twice=True)

    # Both go on in one turn, so the second write waits for its end, and the idle timeout is due by then.
    both = asyncio.gather(post_twice(), post_twice())
    for _ in range(2):
        calls = [await backend.next_call(), await backend.next_call()]
        assert {call.connection for call in calls} == {1, 2}
        for call in calls:
            call.reply()
    await both
    client.close()


class SkippingLoop(asyncio.SelectorEventLoop):
    skipped_s = 0.0

    def time(self):
        return super().time() + self.skipped_s

    async def skip(self, seconds):
        self.skipped_s += seconds
        for _ in range(5):  # for timers to fire, and their tasks to end
            await asyncio.sleep(0)


@pytest.mark.parametrize("sends_heads", [False, True])
def test_a_request_in_a_servers_own_queue_times_out_only_once_that_queue_stands_still(sends_heads):
    async def scenario(loop):
        async with ScriptedBackend() as backend:
            client, heads, requests, calls = client_of(backend.port), asyncio.Queue(), [], []
            client.limits, receiver = UpstreamLimits(3000, 3000, 3000, math.inf), Discard()
            receiver.on_head = heads.put_nowait
            for _ in range(3):
                requests.append(asyncio.create_task(client.request(*EMPTY_POST, receiver)))
                calls.append(await backend.next_call())
                if sends_heads:
                    calls[-1].start()
                    await heads.get()
            for request, call in zip(requests[:2], calls, strict=False):
                await loop.skip(2000)
                if not sends_heads:
                    call.start()
                call.send(b"x")
                call.end()
                await request
            await loop.skip(2500)
            assert not requests[2].done()
            await loop.skip(1000)
            with pytest.raises(UpstreamTimeout):
                await requests[2]

    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(scenario(runner.get_loop()))
