"""A real `headway serve`, under a low limit on open files."""

import asyncio
import contextlib
import json
import resource
import subprocess
import sys

import httpx
import pytest

from sidecar.http.open_files import share_out
from sidecar.telemetry.snapshot import GPUS_PATH
from tests.support.proxy import CHAT, chat, eventually, status_and_body, wire

pytestmark = pytest.mark.slow

MAX_FILES = 256
PLACES = share_out(MAX_FILES, int)[0].served
REQUEST = wire(headers="Connection: close\r\n")


class Served:
    def __init__(self, urls, stack):
        self.url, self.admin_url, self._stack = urls["url"], urls["admin_url"], stack

    async def connect(self, data=REQUEST):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(self.url).port)
        self._stack.callback(writer.close)
        writer.write(data)
        return reader, writer

    async def is_ready(self):
        async with httpx.AsyncClient(verify=False) as http:
            return (await http.get(self.admin_url + "/readyz")).status_code == 200


@pytest.fixture
async def serve_with(backend):
    async def launch(slots):
        process = await asyncio.create_subprocess_exec(
            *("sh", "-c", f'ulimit -Sn 100 && ulimit -Hn {MAX_FILES} && exec "$@"', "sh"),
            *(sys.executable, "-m", "sidecar", "serve", "--backend", backend.url, "--slots", str(slots)),
            *("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"),
            stderr=subprocess.PIPE,
        )
        stack.push_async_callback(process.communicate)
        stack.callback(process.kill)
        while "admin_url" not in (line := json.loads(await process.stderr.readline())):
            pass
        return Served(line, stack)

    async with contextlib.AsyncExitStack() as stack:
        yield launch


def assert_refused(received):
    status, body = status_and_body(received)
    assert (status, "open files" in body["error"]["message"]) == (503, True)
    assert b"\r\nRetry-After: 2\r\n" in received


async def test_a_flood_is_refused_while_those_admitted_reach_the_backend(serve_with, backend):
    headway = await serve_with(slots=1000)
    admitted = [await headway.connect(REQUEST[:-1]) for _ in range(PLACES)]
    silent = [await headway.connect(b"") for _ in range(MAX_FILES)]
    assert_refused(await silent[0][0].read())
    for _ in range(50):
        assert_refused(await (await headway.connect())[0].read())
    late = await headway.connect(b"")
    for _, writer in admitted:
        writer.write(REQUEST[-1:])
    calls = [await backend.next_call() for _ in admitted]
    assert await headway.is_ready()
    for call in calls:
        call.reply()
    assert [status_and_body(await reader.read())[0] for reader, _ in admitted] == [200] * PLACES
    reader, writer = late  # it came when there was no room, and now there is
    writer.write(REQUEST)
    (await backend.next_call()).reply()
    assert status_and_body(await reader.read())[0] == 200


async def test_idle_connections_make_way_and_waiting_requests_take_less_room(serve_with, backend):
    headway = await serve_with(slots=1)
    idle = [await headway.connect(b"") for _ in range(PLACES)]
    await asyncio.sleep(1.2)
    clients = [await headway.connect() for _ in range(PLACES + 10)]
    assert [await reader.read() for reader, _ in idle] == [b""] * PLACES
    assert await headway.is_ready()
    for _ in clients:
        (await backend.next_call()).reply()
    assert {status_and_body(await reader.read())[0] for reader, _ in clients} == {200}


@contextlib.contextmanager
def no_files_left():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_running_out_all_the_same_is_not_held_against_the_backend(start, backend, path, host):
    proxy = await start(backends=[{"url": f"http://{host}:{backend.port}"}])
    watched = proxy.fleet.backends["backend-1"]
    # After these two, no probe is due that would open a socket while the test closes them.
    await eventually(lambda: any(call.target == GPUS_PATH for call in backend.probed))
    await proxy.fleet.check_now([watched])
    await proxy.http.get("/headway/instance")
    for writer in list(backend.writers):  # so that a probe needs a new socket too
        writer.close()
    await eventually(lambda: not backend.writers)
    with no_files_left():
        response = await proxy.post(chat(), path)
        await watched.check()
    assert (response.status_code, "open files" in response.text) == (503, True)
    assert (watched.problem, bool(watched.outlier_detector.strikes)) == (None, False)
