"""A reply's body, through the meter: as SSE, as NDJSON and unframed, and read by every codec."""

import dataclasses
import itertools
import re

from sidecar.protocols import Ending, codec_of
from sidecar.protocols.meter import Framing, Meter
from tests.fuzz.inputs import pieces_of

OPENAI = (
    b'data: {"id":"a","choices":[{"delta":{"role":"assistant","reasoning":"Hm"}}]}\n\n'
    b'data: {"id":"a","choices":[{"delta":{"content":"Hello ","tool_calls":null},"finish_reason":null}]}\n\n'
)
OPENAI_END = (
    b'data: {"choices":[{"delta":{},"finish_reason":"length"}],"usage":{"prompt_tokens":9,'
    b'"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":8}},"timings":{"cache_n":8,'
    b'"prompt_n":1,"prompt_ms":1.5,"predicted_n":2,"predicted_ms":20.5}}\n\ndata: [DONE]\n\n'
)
OLLAMA = (
    b'{"model":"m","message":{"role":"assistant","content":"","thinking":"Hm"},"done":false}\n'
    b'{"model":"m","message":{"role":"assistant","content":"Hello "},"done":false}\n'
)
OLLAMA_END = (
    b'{"message":{"content":""},"done":true,"done_reason":"length","total_duration":9000,"load_duration":1,'
    b'"prompt_eval_count":9,"prompt_eval_duration":100,"eval_count":2,"eval_duration":8000}\n'
)
SEEDS = [
    OPENAI + OPENAI_END,
    (OPENAI + OPENAI_END).replace(b"\n", b"\r\n"),
    OPENAI + b': ping\n\ndata: {"error":{"message":"no"}}\n\n',
    OLLAMA + OLLAMA_END,
    OLLAMA + b'{"error":"no"}\n',
    b'event: message_start\ndata: {"type":"message_start","usage":{"input_tokens":9,"output_tokens":0,'
    b'"cache_read_input_tokens":1}}\n\nevent: message_stop\ndata: {"type":"message_stop"}\n\n',
    b'data: {"type":"response.created","id":"resp_1"}\n\n'
    b'data: {"type":"response.completed","usage":{"input_tokens":9,"output_tokens":2}}\n\n',
    b'data: {"content":"a","stop":true,"stop_type":"limit","tokens_evaluated":9,"tokens_predicted":2}\n\n',
]
_CODECS = [
    codec_of(path)
    for path in ("/v1/completions", "/v1/responses", "/v1/messages", "/api/chat", "/completion", "/unknown")
]
_ENDS = {Framing.SSE: (b"\n\n", b"\n\r\n"), Framing.NDJSON: (b"\n",)}
_KEPT_FRAMES = 4


def _metered(framing, pieces):
    meter, passed = Meter(_CODECS[0], framing), b""
    for piece in pieces:
        # As the proxy does it.
        passed += piece if meter.streams and passed and meter.passes(piece) else meter.feed(piece)
        assert not (meter.streams and passed) or passed.endswith(_ENDS[framing]), "half a frame was passed on"
    return meter, passed, meter.flush()


def _frames_if_regular(framing, passed):
    """Stray blank lines and mixed line ends may be counted either way, since the count is an estimate."""
    for newline in (b"\n", b"\r\n"):
        end = newline * (2 if framing is Framing.SSE else 1)
        *frames, rest = passed.split(end)
        if not rest and all(
            re.fullmatch(rb"[^\r\n]+", line) for each in frames for line in each.split(newline)
        ):
            return len(frames)
    return None


def check(data):
    for framing in Framing:
        runs = [_metered(framing, pieces) for pieces in ([data], pieces_of(data))]
        for meter, passed, rest in runs:
            assert passed + rest == data
            assert not any(end in rest for end in _ENDS.get(framing, ())), "a whole frame was held back"
            assert 0 <= (meter.estimated_tokens(complete=True) or 0) <= len(data)
        (whole, passed, rest), (split, _, split_rest) = runs
        frames = _frames_if_regular(framing, passed) if whole.streams and rest == split_rest else None
        assert frames is None or whole.frames == split.frames == frames
        for codec in _CODECS:
            whole.codec = split.codec = codec
            for number in itertools.chain(*(dataclasses.astuple(each.usage()) for each in (whole, split))):
                assert number is None or 0 <= number < 2**53
            if not whole.streams or (frames is not None and frames <= _KEPT_FRAMES):
                assert (whole.usage(), whole.ending(rest)) == (split.usage(), split.ending(rest))
            if whole.streams:
                before, error = whole.split_at_error(passed)
                assert before + error == passed and (not before or before.endswith(_ENDS[framing]))
                assert not error or codec.ending(passed) is Ending.ERROR
                assert whole.shows_output(passed) in (True, False)
            assert (codec.reply_id(data) or "").encode() in data
