"""Bodies that are read in a child process."""

import gzip
import json

import pytest
import zstandard

from sidecar.proxy import parse_worker
from sidecar.proxy.bodies import BodyTimings
from tests.support.proxy import assert_serves_another, chat, eventually, wire

LARGE = b'"pad":"%b"' % (b"a" * parse_worker.MAX_SMALL_BYTES)
MANY = b'"pad":[%b[]]' % (b"[]," * 50_000)
DENSE = b'"pad":[%b[]]' % (b"[]," * 600_000)
RESERVED = b'"priority":-9,"kv_transfer_params":{"a":1},"vllm_xargs":{"kv_transfer_params":1}'
GZIP = {"Content-Encoding": "gzip"}


def body(*fields):
    return b'{"model":"m",%b}' % b",".join(fields)


@pytest.fixture
async def vllm(start, backend):
    return await start(backends=[{"url": backend.url, "kind": "vllm"}])


@pytest.mark.slow
async def test_the_largest_body_is_queued_by_its_model_and_forecast_and_arrives_intact(
    start, serve, children
):
    backends = [await serve("vllm"), await serve("vllm")]
    backends[1].probes["/v1/models"] = {"data": [{"id": "big", "owned_by": "vllm"}]}
    proxy = await start(*backends)
    opening, closing = json.dumps(chat("777 PAD", model="big")).encode().split(b"PAD")
    code = rb"f({\"a\": [1, \"\\\"]}) " * 700_000  # a prompt's own brackets are no values
    content = (opening + code).ljust(64 * 2**20 - len(closing)) + closing
    pending = proxy.post(content=content)
    call = await backends[1].next_call()
    call.reply()
    assert (await pending).headers["x-headway-predicted-tokens"] == "777"
    assert hash(call.body) == hash(content)
    record = await proxy.record()
    assert (record.model, record.prompt_tokens > 15e6) == ("big", True)
    assert (len(children.pids), children.are_gone()) == (1, True)
    await assert_serves_another(proxy, backends[0])


DISGUISES = {
    "large": lambda: (body(LARGE, RESERVED), {}),
    "many values": lambda: (body(MANY, RESERVED), {}),
    "past the fields that are kept": lambda: (body(MANY, *(b'"%d":0' % i for i in range(300)), RESERVED), {}),
    "escaped": lambda: (body(MANY, RESERVED.replace(b"priority", rb"pri\u006Frity")), {}),
    "compressed": lambda: (gzip.compress(body(LARGE, RESERVED)), GZIP),
    "falsely said to be compressed": lambda: (body(MANY, RESERVED), GZIP),
    "with NaN": lambda: (body(MANY, RESERVED, b'"b":NaN'), {}),
    "UTF-16": lambda: (body(MANY, RESERVED).decode().encode("utf-16"), {}),
}


@pytest.mark.parametrize("name", DISGUISES)
async def test_no_disguise_gets_a_reserved_field_through(vllm, backend, children, name):
    content, headers = DISGUISES[name]()
    vllm.post(content=content, headers=headers | {"X-Vllm-Priority": "-9"})
    call = await backend.next_call()
    call.reply()
    fields = call.json
    assert not fields.keys() & {"priority", "kv_transfer_params"}
    assert (fields["model"], fields["vllm_xargs"], len(fields["pad"]) > 50_000) == ("m", {}, True)
    assert (call.header("content-encoding"), call.header("x-vllm-priority")) == (None, None)
    assert len(children.pids) == 1
    await assert_serves_another(vllm, backend)


@pytest.mark.parametrize("headers", [{"Content-Encoding": "br"}, {"X-Body-Compressed": "zstd"}], ids=str)
async def test_an_engine_is_not_told_to_unpack_what_we_could_not(vllm, backend, headers):
    vllm.post(content=zstandard.compress(body(RESERVED * 9), 19) + b"a" * 5_000_000, headers=headers)
    assert (await backend.next_call()).header(*headers) is None


async def test_a_second_gzip_member_is_not_passed_on_unread(vllm, backend):
    first = body(LARGE)[:-1]
    vllm.post(content=gzip.compress(first) + gzip.compress(b",%b}" % RESERVED), headers=GZIP)
    call = await backend.next_call()
    assert (hash(call.body), call.header("content-encoding")) == (hash(first), None)


async def test_a_clean_compressed_body_keeps_its_bytes(vllm, backend):
    vllm.post(content=(content := gzip.compress(body(LARGE))), headers=GZIP)
    call = await backend.next_call()
    assert (call.body, call.header("content-encoding")) == (content, "gzip")


@pytest.mark.parametrize("pad", [DENSE, b'"pad":' + b"[" * 50_000 + b"]" * 50_000], ids=["dense", "deep"])
async def test_one_that_cannot_be_parsed_passes_unless_it_names_a_reserved_field(vllm, backend, pad):
    refusal = await vllm.post(content=body(pad, RESERVED))
    assert (refusal.status_code, "may not name priority" in refusal.text) == (400, True)
    vllm.post(content=body(pad))
    assert hash((await backend.next_call()).body) == hash(body(pad))


@pytest.mark.parametrize("coding", ["gzip", "zstd"])
async def test_a_bomb_gets_413(proxy, backend, coding):
    if coding == "gzip":
        bomb = gzip.compress(bytes(65 * 2**20), 1)
    else:
        bomb = zstandard.compress(bytes(2**24)) * 4096  # 64 GiB
    assert (await proxy.post(content=bomb, headers={"Content-Encoding": coding})).status_code == 413
    await assert_serves_another(proxy, backend)


HANGS = "import time; time.sleep(60)"


@pytest.mark.parametrize(
    "program",
    [
        "raise SystemExit(1)",
        "import sys; sys.stdin.buffer.read(); print('garbage')",
        """import sys; sys.stdin.buffer.read(); print('[9,9,{},"",99]\\nhalf'); sys.exit(1)""",
        """import sys; sys.stdin.buffer.read(); print('[9,9,{},"",99]\\nhalf')""",
        HANGS,
    ],
    ids=["at once", "garbage", "half way", "cut short", "hangs"],
)
async def test_a_child_that_fails_gives_503(start, backend, children, program):
    proxy = await start(body_timings=BodyTimings(parse_worker_s=0.1) if program == HANGS else BodyTimings())
    children.run(program)
    response = await proxy.post(content=body(MANY))
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert "large bodies" in response.text and backend.calls.empty()
    await eventually(children.are_gone)
    await assert_serves_another(proxy, backend)


async def test_clients_that_leave_meanwhile_leave_nothing_behind(proxy, backend, children):
    children.run(HANGS)
    large = wire(chat("a" * parse_worker.MAX_SMALL_BYTES))
    for started in (1, 2, 3):  # one more than may run at once
        _, writer = await proxy.connect(large)
        await eventually(lambda started=started: len(children.pids) == started)
        writer.close()
        await eventually(children.are_gone)
    await assert_serves_another(proxy, backend)
