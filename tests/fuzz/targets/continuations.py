"""Two attempts of an answer, with a form feed between them, through each API's continuation."""

import orjson

from sidecar.protocols import Ending, codec_of
from sidecar.protocols.meter import Framing, Meter
from tests.fuzz.inputs import pieces_of
from tests.fuzz.targets.frames import OLLAMA, OLLAMA_END, OPENAI, OPENAI_END

SEEDS = [
    OPENAI + b"\f" + OPENAI + OPENAI_END,
    (OPENAI + b": ping\n\n\f" + OPENAI_END).replace(b"\n", b"\r\n"),
    OLLAMA + b"\f" + OLLAMA + OLLAMA_END,
]
_REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "options": {"num_predict": 9}}


def _continued(path, framing, first_attempt, second_attempt):
    codec = codec_of(path)
    continuation, meter = codec.continuation(path), Meter(codec, framing)
    for piece in first_attempt:
        continuation.delivered(meter.feed(piece))
        continuation.catch_up()
    said = continuation.words.text, continuation.words.thinking, continuation.tokens, continuation.finished
    if continuation.final or not continuation.tokens:
        return said, None
    assert (
        codec.ending(continuation.closing(meter.sample())) is Ending.COMPLETE or b"[DONE]" in meter.sample()
    )
    continuation.cut(decode_s=1.5)
    resumed = orjson.loads(orjson.dumps(continuation.resumed(_REQUEST, continuation.words.trimmed())))
    assert resumed["messages"][-1]["content"] == continuation.words.text.rstrip()
    assert 1 <= resumed["max_tokens"] <= 9 and 1 <= resumed["options"]["num_predict"] <= 9
    continuation.expect()
    meter = Meter(codec, framing)
    for piece in second_attempt:
        continuation.mend(meter.feed(piece))
    assert continuation.words.text.startswith(said[0]) and continuation.words.thinking.startswith(said[1])
    return said, (continuation.words.text, continuation.words.thinking, continuation.finished)


def check(data):
    first, _, second = data.partition(b"\f")
    for api in (("/v1/chat/completions", Framing.SSE), ("/api/chat", Framing.NDJSON)):
        assert _continued(*api, [first], [second]) == _continued(*api, pieces_of(first), pieces_of(second))
