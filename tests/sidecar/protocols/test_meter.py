"""The replies here have the shapes that Ollama and llama-server send."""

import pytest

from sidecar.protocols import Ending, codec_of
from sidecar.protocols.meter import MAX_FRAME_BYTES, FrameTooLarge, Framing, Meter


def sse(*frames):
    return "".join(f"{frame}\n\n" if frame.startswith("event") else f"data: {frame}\n\n" for frame in frames)


TEXT = r'{"choices":[{"delta":{"content":"é \"completion_tokens\": 99"},"finish_reason":null}]}'
STOP = '{"choices":[{"delta":{},"finish_reason":"stop"}]}'
TIMINGS = '"timings":{"cache_n":36,"prompt_n":1,"prompt_ms":62.5,"predicted_n":4,"predicted_ms":200.0}'
USAGE = '{"choices":[],"usage":{"prompt_tokens":37,"completion_tokens":4}}'
ANTHROPIC = sse(
    'event: message_start\ndata: {"usage":{"cache_read_input_tokens":36,"input_tokens":1,"output_tokens":0}}',
    *['event: content_block_delta\ndata: {"delta":{"text":"a"}}'] * 4,
    'event: message_delta\ndata: {"delta":{"stop_reason":"max_tokens"},"usage":{"output_tokens":4}}',
    'event: message_stop\ndata: {"type":"message_stop"}',
)
RESPONSE = (
    '"usage":{"input_tokens":37,"input_tokens_details":{},"output_tokens":4,"output_tokens_details":{}}'
)
OLLAMA = (
    '{"done":true,"done_reason":"length","prompt_eval_count":37,"eval_count":4,"eval_duration":200000000}'
)

REPLIES = {
    "usage": ("/v1/chat/completions", Framing.SSE, sse(TEXT, STOP, USAGE, "[DONE]"), False),
    "crlf": ("/v1/chat/completions", Framing.SSE, sse(TEXT, USAGE, "[DONE]").replace("\n", "\r\n"), False),
    "timings": (
        "/v1/chat/completions",
        Framing.SSE,
        sse(TEXT, f'{{"finish_reason":"length",{TIMINGS}}}'),
        True,
    ),
    "whole": ("/v1/completions", Framing.NONE, USAGE, False),
    "anthropic": ("/v1/messages", Framing.SSE, ANTHROPIC, True),
    "responses": ("/v1/responses", Framing.SSE, sse(f'{{{RESPONSE},"type":"response.completed"}}'), False),
    "ollama": ("/api/chat", Framing.NDJSON, f'{{"done":false}}\n{OLLAMA}\n', True),
    "ollama, no last newline": ("/api/generate", Framing.NDJSON, f'{{"done":false}}\n{OLLAMA}', True),
    "llama.cpp": ("/completion", Framing.SSE, sse(f'{{"stop":true,"stop_type":"limit",{TIMINGS}}}'), True),
}


@pytest.mark.parametrize(("path", "framing", "reply", "capped"), REPLIES.values(), ids=REPLIES)
def test_usage_is_read_wherever_the_reply_is_split(path, framing, reply, capped):
    data = reply.encode()
    halves = [[data[:cut], data[cut:]] for cut in range(1, len(data))]
    for pieces in [*halves, [data], [bytes([byte]) for byte in data]]:
        meter = Meter(codec_of(path), framing)
        passed = [meter.feed(piece) for piece in pieces]
        assert all(piece.replace(b"\r", b"").endswith(framing.value) for piece in passed if piece)
        assert b"".join(passed) + meter.count(meter.flush()) == data
        usage = meter.usage()
        assert (usage.prompt_tokens, usage.output_tokens, usage.capped) == (37, 4, capped)
        assert meter.ending() is Ending.COMPLETE


def test_a_stream_with_no_usage_is_estimated_from_its_frames():
    meter = Meter(codec_of("/v1/chat/completions"), Framing.SSE)
    meter.feed(sse(*[TEXT] * 9, STOP, "[DONE]").encode())
    assert meter.usage().output_tokens is None
    assert meter.estimated_tokens(complete=True) == 9


def test_usage_is_found_after_megabytes_of_embeddings():
    meter = Meter(codec_of("/v1/embeddings"), Framing.NONE)
    for piece in [b'{"data":[', *[b"0.123," * 10_000] * 50, b'0],"usage":{"prompt_tokens": 812}}']:
        meter.feed(piece)
    assert meter.usage().prompt_tokens == 812


def test_a_frame_without_end_is_refused():
    meter = Meter(codec_of("/api/chat"), Framing.NDJSON)
    with pytest.raises(FrameTooLarge):
        meter.feed(b"x" * (MAX_FRAME_BYTES + 1))
