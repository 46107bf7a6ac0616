"""The admin port has the data port's bounds."""

import asyncio
import dataclasses

import httpx
import pytest

from sidecar.http import asgi
from tests.support.proxy import eventually, status_and_body

GET = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /api/v1/policy HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture
async def connect(start):
    limits = dataclasses.replace(asgi.LIMITS, read_timeout_s=0.2, write_timeout_s=0.2)
    proxy, writers = await start(admin_limits=limits), []

    async def connect_and_send(data):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(proxy.headway.admin_url).port)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    yield connect_and_send
    assert (await proxy.admin("/healthz")).status_code == 200
    for writer in writers:
        writer.transport.abort()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not http\r\n\r\n", 400),
        (GET, 408),
        (GET + b"A: " + b"a" * 70_000, 431),
        (POST + b"Content-Length: 9\r\n\r\n{", 408),
        (POST + b"Content-Length: %d\r\n\r\n" % 2**60, 413),
        (POST + b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + b"a" * 70_000, 413),
        (
            POST
            + b"Connection: close\r\nContent-Type: application/json\r\nContent-Length: 60000\r\n\r\n"
            + b"[" * 60_000,
            400,
        ),
    ],
    ids=["garbage", "stalled head", "large head", "stalled body", "declared body", "chunked body", "nesting"],
)
async def test_bad_requests_get_a_bounded_answer(connect, data, status):
    reader, _ = await connect(data)
    found, body = status_and_body(await asyncio.wait_for(reader.read(), 10))
    assert (found, list(body)) == (status, ["detail"])


async def test_thousands_of_pipelined_requests_are_cut_short(connect):
    reader, _ = await connect((GET + b"\r\n") * 3000)
    answers = await asyncio.wait_for(reader.read(), 10)
    assert (answers.count(b"HTTP/1.1 200"), answers.count(b"HTTP/1.1 429")) == (512, 1)


async def test_a_reader_that_never_reads_is_dropped(connect):
    request = b"GET /static/vendor/uplot/uPlot.esm.js HTTP/1.1\r\nHost: localhost\r\n\r\n"
    _, writer = await connect(request * 400)

    def is_dropped():
        if not writer.is_closing():
            writer.write(b"\r\n")
        return writer.is_closing()

    assert await eventually(is_dropped)
