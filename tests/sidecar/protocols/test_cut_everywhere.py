"""Wherever an answer is cut, and however its rest comes back, the client reads the one unbroken answer."""

import functools
import itertools
import json
import random
from dataclasses import replace

import pytest

from policies.job import Progress
from sidecar.protocols import codec_of
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.meter import Meter, framing_of
from sidecar.protocols.registry import CODECS
from sidecar.proxy.held_calls import HeldCalls
from testbed import sdks
from tests.support.answers import Answer, answer_of, read_reply, read_stream
from tests.support.dialects import DIALECTS, GENERATE, TEXT, THINKING, Run, joined, tokens_of

THOUGHT = tokens_of(THINKING, "Is", " 1", " <", "2", "\n", "so?")
SPEECH = tokens_of(TEXT, "Yes", ",", "\n", "\n", "é", " ", '"tool_calls"', " error")
READ, WRITE = tokens_of("read", '{"path":', '"a"}'), tokens_of("write", '{"done"', ":true", ',"error":1}')
SCRIPTS = {
    "text": SPEECH,
    "thinking": THOUGHT + SPEECH,
    "two calls": THOUGHT + SPEECH + READ + WRITE,
    "thinking and a call": THOUGHT + WRITE,
    "only a call": READ,
}
CLOSING_TAG = tokens_of(TEXT, "</", "think", ">\n\n")
QUESTION = "Well?"


def continuation_for(dialect):
    return codec_of(dialect.path).continuation(dialect.path)


def cases():
    """The rest comes as the first part did, with its thinking as text, or from Ollama's /api/generate."""
    for dialect, (name, script) in itertools.product(DIALECTS, SCRIPTS.items()):
        thinks, calls_tools = bool(joined(script, THINKING)), Run(script).calls_tools
        if (thinks and not dialect.thinks) or (calls_tools and not dialect.calls_tools):
            continue
        ways = ["alike"]
        if dialect.engine == "ollama":
            ways += ["tagged"] * thinks + ["generate"] * (
                continuation_for(dialect).takes_generate > calls_tools
            )
        yield from (pytest.param(dialect, script, way, id=f"{dialect}, {name}, {way}") for way in ways)


class Relay:
    """What the proxy does with an answer's attempts, without the network."""

    def __init__(self, dialect, script, way="alike"):
        self.dialect, self.script, self.way = dialect, script, way
        self.codec, self.continuation = codec_of(dialect.path), continuation_for(dialect)
        self.request = self.continuation.streamed(dialect.request(QUESTION))
        assert self.continuation.fits(self.request)
        self.sent, self.attempts = b"", 1
        self.source, self.frames = dialect, dialect.frames(Run(script, prompt=QUESTION))

    def relay(self, size_bytes=None, chance=None):
        """The attempt's first bytes, in one piece or, by chance, in several."""
        data, continuation = b"".join(self.frames)[:size_bytes], self.continuation
        meter = Meter(self.codec, framing_of(self.source.content_type.encode()))
        calls = HeldCalls(self.codec, continuation, Progress()) if self.dialect.calls_tools else None
        ends = sorted(chance.choices(range(len(data) + 1), k=8)) if chance else []
        for start, end in itertools.pairwise([0, *ends, None]):
            frames = meter.cut(data[start:end])
            frames = calls.filter(frames, 0.0) if calls and self.source is self.dialect else frames
            if self.attempts == 1:
                continuation.delivered(frames)
            self.sent += continuation.mend(frames) if self.attempts > 1 else frames
        continuation.catch_up()

    def resume(self):
        continuation = self.continuation
        assert continuation.can_be_cut()
        continuation.cut(decode_s=1.0)
        words = continuation.words.trimmed()
        skipped = next(count for count in itertools.count() if self._words_in(count) == words)
        rest, way = self.script[skipped:], self.way if skipped else "alike"
        if self.way == "alike":
            assert continuation.earlier_tokens == skipped
        continuation.earlier_tokens = skipped  # as the engine counts them, where frames will not do
        prompt = continuation.resumed(self.request, words).get("prompt")
        thinks_as_text = way != "alike" and not words.text
        continuation.expect(closing_tag="</think>" * thinks_as_text, generate=way == "generate")
        continuation.resumed(self.request, Words(text="as in the check for a pause that is then called off"))
        written = len(rest)
        if thinks_as_text:
            thought = [token.text for token in rest if token.kind == THINKING]
            rest = [*tokens_of(TEXT, *thought), *CLOSING_TAG, *rest[len(thought) :]]
        self.attempts += 1
        self.source = GENERATE if way == "generate" else self.dialect
        self.frames = self.source.frames(Run(rest, self.attempts, skipped, written, prompt))

    def close(self):
        self.sent += self.continuation.closing(self.sent)

    def _words_in(self, count):
        assert count <= len(self.script), "the client has words that are not the answer's"
        return Words(joined(self.script[:count], THINKING), joined(self.script[:count], TEXT))


def cut_points(frames, chance):
    """Before and after every frame, and inside each."""
    ends = [0, *itertools.accumulate(map(len, frames))]
    return sorted([*ends, *(chance.randrange(start + 1, end) for start, end in itertools.pairwise(ends))])


def cut_at(relay, first_point, cuts, chance):
    """False if an attempt broke after the answer's end, and so perhaps before its usage."""
    for cut in range(cuts):
        relay.relay(chance.choice(cut_points(relay.frames, chance)) if cut else first_point, chance)
        if relay.continuation.finished:
            relay.close()
            return False
        relay.resume()
    relay.relay(None, chance)
    return True


@pytest.mark.parametrize(("dialect", "script", "way"), list(cases()))
def test_the_client_reads_one_whole_answer(dialect, script, way):
    chance, expected = random.Random(f"{dialect} {way}"), answer_of(script)
    for point, more in itertools.product(cut_points(dialect.frames(Run(script)), chance), (False, True)):
        relay = Relay(dialect, script, way)
        has_usage = cut_at(relay, point, chance.choice((2, 3)) if more else 1, chance)
        (assembly := relay.continuation.assembly()).add(relay.sent)
        status, reply = assembly.result()
        for answer in (read_stream(dialect.path, relay.sent), read_reply(dialect.path, reply)):
            assert (status, answer if has_usage else replace(answer, usage=expected.usage)) == (200, expected)
        assert reply.get("prompt", QUESTION) == QUESTION


SDKS = {
    "/api/chat": sdks.ollama_chat,
    "/api/generate": sdks.ollama_generate,
    "/v1/chat/completions": sdks.chat,
    "/v1/completions": sdks.completions,
    "/completion": sdks.llama_completion,
    "/v1/messages": sdks.messages,
    "/v1/responses": sdks.responses,
}


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
async def test_the_official_sdk_accumulates_the_same_answer(backend, dialect):
    script = SCRIPTS["two calls" if dialect.calls_tools else "thinking" if dialect.thinks else "text"]
    # The helper refuses events without indexes, cut or not.
    api = functools.partial(sdks.responses, helper=False) if dialect.note else SDKS[dialect.path]
    expected = answer_of(script)

    async def play(call):
        call.start(dialect.content_type)
        call.send(relay.sent)
        call.end()

    backend.handler = play
    for share in (0.25, 0.5, 0.75):
        relay = Relay(dialect, script)
        for _ in range(3):
            relay.relay(len(b"".join(relay.frames[: int(share * (len(relay.frames) - 2))])))
            relay.resume()
        relay.relay()
        answer = await api(sdks.Ask(backend.url, "m", QUESTION, 99))
        assert answer == sdks.Answer(expected.thinking, expected.text, expected.calls, *expected.usage)


def test_every_continuation_is_covered():
    codecs = [codec() for codec in CODECS]
    found = {type(codec.continuation(path)) for codec in codecs for path in codec.generating_paths.split()}
    assert found - {type(None)} == {type(continuation_for(dialect)) for dialect in DIALECTS}


@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
@pytest.mark.parametrize("attempts", [1, 2])
def test_an_answer_that_breaks_at_its_limit_is_given_the_ending_of_its_api(dialect, attempts):
    script = SCRIPTS["thinking" if dialect.thinks else "text"]
    relay = Relay(dialect, script)
    for last_word in ("Yes", "é")[-attempts:]:
        if relay.sent:
            relay.resume()
        count = next(n for n, frame in enumerate(relay.frames, 1) if last_word.encode() in frame)
        relay.relay(len(b"".join(relay.frames[:count])))
    relay.close()
    answer = read_stream(dialect.path, relay.sent)
    assert replace(answer, usage=None) == Answer(joined(script, THINKING), "Yes,\n\né", hit_limit=True)
    assert answer.usage is None or answer.usage[1] in (0, len(script) - 3)


@pytest.mark.parametrize("dialect", [each for each in DIALECTS if each.error_frame(500, "")], ids=str)
def test_the_error_of_a_resumed_attempt_reads_as_the_engine_sent_it(dialect):
    relay = Relay(dialect, SPEECH)
    relay.relay(len(b"".join(relay.frames[:6])))
    relay.resume()
    error = dialect.error_frame(503, "no")
    assert relay.continuation.mend(error) == error
    (assembly := relay.continuation.assembly()).add(relay.sent + error)
    status, reply = assembly.result()
    assert (status, [*reply], '"no"' in json.dumps(reply)) == (503, ["error"], True)
