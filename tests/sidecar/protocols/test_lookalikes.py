"""Requests and replies that resemble something they are not."""

import pytest

from sidecar.protocols import Ending, codec_of
from sidecar.protocols.meter import Framing, Meter


def metered(path, framing, *blocks):
    meter = Meter(codec_of(path), framing)
    for block in blocks:
        meter.feed(block)
    return meter


@pytest.mark.parametrize("block_bytes", [9, 4096, 10**6])
@pytest.mark.parametrize("layout", [b'{%(usage)b,"data":[%(data)b]}', b'{"data":[%(data)b],%(usage)b}'])
def test_usage_is_found_at_either_end_of_a_long_reply(layout, block_bytes):
    body = layout % {b"usage": b'"usage":{"prompt_tokens":321}', b"data": b"0.125," * 30_000 + b"1"}
    blocks = [body[start : start + block_bytes] for start in range(0, len(body), block_bytes)]
    assert metered("/v1/embeddings", Framing.NONE, *blocks).usage().prompt_tokens == 321


def test_an_empty_finish_reason_is_no_ending():
    frame = b'data: {"choices":[{"delta":{"content":"a"},"finish_reason":""}]}\n\n'
    assert metered("/v1/chat/completions", Framing.SSE, frame).ending() is Ending.MISSING


def test_a_tool_argument_named_done_is_no_ending():
    call = b'{"message":{"tool_calls":[{"function":{"arguments":{"done":true}}}]},"done":false}\n'
    assert metered("/api/chat", Framing.NDJSON, call).ending() is Ending.UNMARKED
    assert metered("/api/chat", Framing.NDJSON, call, b'{"error":"died"}\n').ending() is Ending.ERROR
    assert metered("/api/chat", Framing.NDJSON, call, b'{"done":true}\n').ending() is Ending.COMPLETE


def test_an_unreadable_ollama_body_is_not_taken_for_a_model_load():
    ollama = codec_of("/api/chat")
    assert ollama.read({}).answers == 1
    assert ollama.read({"model": "m"}).answers == 0


@pytest.mark.parametrize("path", ["/api/v0/chat/completions", "/api/v1/chat/completions"])
def test_versioned_api_paths_are_not_ollamas(path):
    """An SSE client would skip Ollama's bare error line, and take a broken stream for a whole one."""
    assert codec_of(path).error_frame(502, "died").startswith(b"data: ")
    assert codec_of("/api/version").name == "ollama"
