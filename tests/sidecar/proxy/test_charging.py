"""Every request that does work is charged its tokens, or else its time."""

import asyncio
import gzip
import json
import os
import zlib

import pytest
import zstandard

from tests.support.proxy import CHAT, chat, wire

USAGE = {"usage": {"prompt_tokens": 4000, "completion_tokens": 1000}}
STREAM = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n' * 7 + b"data: [DONE]\n\n"


def respond(call, body, content_type="application/json", headers=""):
    head = f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    call.raw(head.encode() + body)


async def is_limited(proxy, backend):
    async def answer(call):
        call.reply()

    backend.handler = answer
    return (await proxy.post(chat("1"))).status_code == 429


@pytest.mark.parametrize(
    ("path", "usage", "tokens"),
    [
        ("/v1/rerank", {"total_tokens": 5000}, (5000, 0)),
        ("/rerank", {"total_tokens": 5000}, (5000, 0)),
        ("/v2/rerank", {"total_tokens": 5000}, (5000, 0)),
        ("/v1/score", {"prompt_tokens": 5000, "total_tokens": 5000}, (5000, 0)),
        ("/v1/audio/transcriptions", {"input_tokens": 4000, "output_tokens": 1000}, (4000, 1000)),
        (
            "/v1/messages",
            {"input_tokens": 1, "cache_creation_input_tokens": 4000, "output_tokens": 9},
            (4001, 9),
        ),
        ("/made-up", {"prompt_tokens": 4000, "total_tokens": 5000}, (4000, 1000)),
    ],
)
async def test_usage_is_read_as_each_route_states_it(start, backend, path, usage, tokens):
    proxy = await start(other_tenants={"tokens_per_minute": 3000})
    pending = proxy.post({"model": "m", "query": "q", "documents": ["a"]}, path)
    (await backend.next_call()).reply({"usage": usage})
    await pending
    record = await proxy.record()
    assert (record.prompt_tokens, record.output_tokens) == tokens
    assert await is_limited(proxy, backend)


async def test_a_rerank_with_no_usage_is_charged_its_documents(proxy, backend):
    pending = proxy.post({"model": "m", "query": "q", "documents": ["word" * 500] * 10}, "/v1/rerank")
    (await backend.next_call()).reply({"results": []})
    await pending
    assert (await proxy.record()).prompt_tokens == pytest.approx(5000, rel=0.01)


@pytest.mark.parametrize(
    ("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstandard.compress)]
)
async def test_a_compressed_reply_is_charged_its_tokens_and_passes_as_it_is(proxy, backend, coding, pack):
    packed = pack(json.dumps({"text": os.urandom(100_000).hex(), **USAGE}).encode())
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(answer_next(backend, packed, headers=f"Content-Encoding: {coding}\r\n"))
        async with proxy.http.stream("POST", CHAT, json=chat()) as response:
            assert b"".join([piece async for piece in response.aiter_raw()]) == packed
    record = await proxy.record()
    assert (record.prompt_tokens, record.output_tokens, record.estimated) == (4000, 1000, False)


async def answer_next(backend, *response, **options):
    respond(await backend.next_call(), *response, **options)


@pytest.mark.parametrize(
    ("body", "headers"), [(STREAM, ""), (gzip.compress(STREAM), "Content-Encoding: gzip\r\n")]
)
async def test_a_buffered_stream_is_charged_by_its_frames(proxy, backend, body, headers):
    pending = proxy.post(chat(stream=True))
    await answer_next(backend, body, "text/event-stream", headers)
    assert (await pending).content == STREAM
    assert (await proxy.record()).output_tokens == 6  # one of the seven is taken for the finish reason


@pytest.mark.parametrize(
    ("path", "body", "content_type", "headers"),
    [
        ("/v1/audio/speech", b"RIFF" + bytes(10**6), "audio/wav", ""),
        ("/v1/images/generations", b'{"data":[{"b64_json":"%b"}]}' % (b"A" * 10**6), "application/json", ""),
        (CHAT, b"\x1b" * 10**6, "application/json", "Content-Encoding: unheard-of\r\n"),
    ],
    ids=["audio", "image", "unknown coding"],
)
@pytest.mark.parametrize(("took_s", "tokens_per_minute", "limited"), [(0, 10_000, False), (0.5, 10, True)])
async def test_bytes_that_are_not_text_are_charged_by_time(
    start, backend, path, body, content_type, headers, took_s, tokens_per_minute, limited
):
    proxy = await start(other_tenants={"tokens_per_minute": tokens_per_minute})
    pending = proxy.post({"model": "m", "input": "hi"} | ({} if path == CHAT else {"max_tokens": 1}), path)
    call = await backend.next_call()
    await asyncio.sleep(took_s)
    respond(call, body, content_type, headers)
    await pending
    assert (await proxy.record()).output_tokens == 0
    assert await is_limited(proxy, backend) == limited


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "took_s", "tokens_per_minute"),
    [("word" * 5000, 0, 3000), ("1", 0.5, 10)],
    ids=["prompt", "time"],
)
async def test_a_request_abandoned_before_any_reply_is_charged(
    start, backend, stream, text, took_s, tokens_per_minute
):
    proxy = await start(other_tenants={"tokens_per_minute": tokens_per_minute})
    pending = proxy.post(chat(text, stream=stream))
    await backend.next_call()
    await asyncio.sleep(took_s)
    pending.cancel()
    assert (await proxy.record()).prompt_tokens >= len(text) // 4
    assert await is_limited(proxy, backend)


async def test_one_abandoned_in_the_queue_or_refused_by_the_backend_costs_nothing(start, backend):
    proxy = await start(other_tenants={"tokens_per_minute": 3000})
    first = proxy.post(chat("word" * 2000))
    call = await backend.next_call()
    (await proxy.enqueue(chat("word" * 5000))).cancel()
    await proxy.record()
    call.reply({"error": "too long"}, 400)
    await first
    assert not await is_limited(proxy, backend)


async def test_a_background_response_is_charged_its_forecast(start, backend):
    proxy = await start(other_tenants={"tokens_per_minute": 3000})
    pending = proxy.post({"model": "m", "input": "5000 words", "background": True}, "/v1/responses")
    (await backend.next_call()).reply({"id": "resp_1", "status": "queued", "usage": None})
    await pending
    assert await is_limited(proxy, backend)


async def test_so_is_a_streamed_one_whose_client_leaves(start, backend):
    proxy = await start(other_tenants={"tokens_per_minute": 3000})
    body = {"model": "m", "input": "5000 words", "background": True, "stream": True}
    reader, writer = await proxy.connect(wire(body, "/v1/responses"))
    (call := await backend.next_call()).start()
    call.send(b'data: {"type":"response.created","response":{"background":true}}\n\n')
    await reader.readuntil(b"response.created")
    writer.close()
    await proxy.record()
    assert await is_limited(proxy, backend)


@pytest.mark.parametrize("fields", [{"prompt": ["Hi", "word" * 100]}, {"prompt": "word" * 100, "n": 2}])
async def test_llama_server_states_the_usage_of_one_answer_in_several(proxy, backend, fields):
    pending = proxy.post({"model": "m", **fields}, "/v1/completions")
    usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 10}, "timings": {"prompt_n": 1}}
    (await backend.next_call()).reply(usage)
    await pending
    record = await proxy.record()
    assert (record.prompt_tokens >= 100, record.output_tokens) == (True, 20)


async def test_stated_output_is_charged_though_none_was_expected(proxy, backend):
    pending = proxy.post({"model": "m", "Prompt": "hi", "stream": False}, "/api/generate")
    (await backend.next_call()).reply({"done": True, "prompt_eval_count": 3, "eval_count": 30})
    await pending
    assert (await proxy.record()).output_tokens == 30
