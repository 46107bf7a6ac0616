"""Two attempts of an answer, with a form feed between them, through each API's continuation and assembly."""

import orjson

from policies.job import Progress
from sidecar.protocols import codec_of
from sidecar.protocols.continuations.events import encoded
from sidecar.protocols.meter import Framing, Meter, framing_of
from sidecar.proxy.held_calls import HeldCalls
from tests.fuzz.inputs import pieces_of
from tests.fuzz.targets.frames import OLLAMA, OLLAMA_END, OPENAI, OPENAI_END
from tests.support.dialects import DIALECTS, TEXT, THINKING, Run, tokens_of

_WORDS, _CALL = tokens_of(THINKING, "Hm") + tokens_of(TEXT, "Hello "), tokens_of("look", '{"a":', "1}")


def attempts_of(dialect):
    """The events of one that is cut, and of the one that goes on."""
    first = [*dialect.events(Run(_WORDS))]
    kept = next(count for count, event in enumerate(first, 1) if "Hello" in str(event))
    second = Run(tokens_of(TEXT, " you</think>", "!") + _CALL * dialect.calls_tools, 2, len(_WORDS))
    return first[:kept], [*dialect.events(second)]


def _seed(dialect):
    return b"\f".join(b"".join(map(dialect.frame, events)) for events in attempts_of(dialect))


SEEDS = [
    OPENAI + b"\f" + OPENAI + OPENAI_END,
    (OPENAI + b": ping\n\n\f" + OPENAI_END).replace(b"\n", b"\r\n"),
    OLLAMA + b"\f" + OLLAMA + OLLAMA_END,
    OPENAI + b'\f{"response":"a</think>b"}\n' + OLLAMA_END + b'{"error":"no","status":400}\n',
    *map(_seed, DIALECTS),
]
_APIS = {dialect.path: dialect for dialect in DIALECTS}.values()
_LIMITS = dict.fromkeys(("max_tokens", "max_output_tokens"), 9) | {"options": {"num_predict": 9}}
WAYS = ({}, {"closing_tag": "</think>"}, {"generate": True})


def continued(dialect, way, first_attempt, second_attempt):
    codec, framing = codec_of(dialect.path), framing_of(dialect.content_type.encode())
    continuation, meter = codec.continuation(dialect.path), Meter(codec, framing)
    assembly = continuation.assembly()
    for frames in map(meter.feed, first_attempt):
        assembly.add(frames)
        continuation.delivered(frames)
        continuation.catch_up()
    said = continuation.words
    if continuation.can_be_cut() and (continuation.takes_generate or "generate" not in way):
        continuation.cut(decode_s=1.5)
        resumed = orjson.loads(
            orjson.dumps(continuation.resumed(dialect.request("Hi", **_LIMITS), said.trimmed()))
        )
        limits = resumed["max_tokens"], resumed["max_output_tokens"], resumed["options"]["num_predict"]
        assert all(1 <= limit <= 9 for limit in limits)
        assert orjson.dumps(said.trimmed().text)[1:-1] in orjson.dumps(resumed)
        continuation.expect(**way)
        for frames in map(
            Meter(codec, Framing.NDJSON if "generate" in way else framing).feed, second_attempt
        ):
            assembly.add(continuation.mend(frames))
        assert all(map(str.startswith, continuation.words, said))
    if continuation.finished or (continuation.tokens and not continuation.final):
        assembly.add(continuation.closing(b""))
    status, reply = assembly.result()
    assert status == 200 or status >= 400
    return said, continuation.words, status, encoded(reply)


def _held(dialect, pieces):
    """Calls are held back whole and in order, and nothing else is lost but comments."""
    codec = codec_of(dialect.path)
    continuation, meter = (
        codec.continuation(dialect.path),
        Meter(codec, framing_of(dialect.content_type.encode())),
    )
    calls, frames = HeldCalls(codec, continuation, Progress()), [*map(meter.feed, pieces)]
    passed = b"".join(calls.filter(each, 0.0) for each in frames) + calls.release()
    assert continuation.format.split(passed) == continuation.format.split(b"".join(frames))


def check(data):
    first, _, second = data.partition(b"\f")
    for dialect in _APIS:
        for way in WAYS:
            whole = continued(dialect, way, [first], [second])
            assert whole[:2] == continued(dialect, way, pieces_of(first), pieces_of(second))[:2]
        if dialect.calls_tools:
            _held(dialect, [second])
