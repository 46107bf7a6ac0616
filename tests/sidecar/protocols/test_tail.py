"""An answer's latest frames say which part it is in, in every API."""

import json

import pytest

from sidecar.protocols import codec_of
from sidecar.protocols.continuations.tail import Part, Tail
from sidecar.protocols.meter import Meter, framing_of
from sidecar.protocols.thinking import shows_thinking
from tests.support.dialects import DIALECTS, TEXT, THINKING, Run, tokens_of

THINKERS = [each for each in DIALECTS if each.thinks]
CHAT = next(each for each in DIALECTS if each.path == "/v1/chat/completions")


def counting(kind, count, name="w"):
    return tokens_of(kind, *(f" {name}{number}." for number in range(count)))


class Stream:
    def __init__(self, dialect, tokens, spelled=lambda frame: frame, keeps_all=True):
        codec = codec_of(dialect.path)
        self.meter = Meter(codec, framing_of(dialect.content_type.encode()))
        self.tail = Tail(codec.continuation(dialect.path), keeps_all=keeps_all)
        self._frames = map(spelled, dialect.frames(Run(tokens)))

    def go_to(self, marker=None):
        """Passes the frame that holds it, or else all."""
        for frame in self._frames:
            self.meter.count(frame)
            if self.tail.wants_frames:
                self.tail.add(frame, self.meter.frames)
            if marker and marker in frame:
                break
        return self.tail

    def read_to(self, marker):
        self.go_to(marker).catch_up(self.meter.sample(), self.meter.frames)
        return self.tail

    def skip_to(self, marker):
        self.go_to(marker).skip_ahead(self.meter.sample(), self.meter.frames)
        return self.tail


@pytest.mark.parametrize("dialect", THINKERS, ids=str)
def test_thinking_gives_way_to_text(dialect):
    stream = Stream(dialect, counting(THINKING, 30, "t") + counting(TEXT, 30))
    assert stream.read_to(b"t20.").part is Part.THINKING
    stream.go_to(b"w0.")
    first_of_text = stream.meter.frames - 1
    tail = stream.read_to(b"w20.")
    assert (tail.part, tail.thought, tail.since_frames) == (Part.TEXT, True, first_of_text)


@pytest.mark.parametrize("dialect", [each for each in DIALECTS if each.calls_tools], ids=str)
def test_a_call_is_seen_from_its_first_frame(dialect):
    stream = Stream(dialect, counting(TEXT, 9) + tokens_of("write", '{"text":', '"a"}'))
    assert stream.read_to(b"w8.").part is Part.TEXT
    assert (stream.read_to(b"write").part, stream.tail.thought) == (Part.CALL, False)


@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
@pytest.mark.parametrize(
    "opening, closing",
    [(["<think>"], ["</think>"]), (["\n", "<th", "ink", ">"], ["</", "think", ">\n"])],
    ids=["whole", "in pieces"],
)
def test_tags_in_the_text_are_followed_though_nobody_looks(dialect, opening, closing):
    thinking = tokens_of(TEXT, *opening) + counting(TEXT, 1500, "t") + tokens_of(TEXT, *closing)
    stream = Stream(
        dialect,
        thinking + counting(TEXT, 1500),
        lambda frame: frame.replace(b"<", b"\\u003c"),
        keeps_all=False,
    )
    tail = stream.read_to(b"w1499.")
    assert (tail.part, tail.thought) == (Part.TEXT, True)
    assert tail.since_frames == pytest.approx(1500, abs=12)


@pytest.mark.parametrize("dialect", THINKERS, ids=str)
def test_thinking_is_remembered_long_after_its_frames_have_gone(dialect):
    stream = Stream(dialect, counting(THINKING, 5, "t") + counting(TEXT, 3000))
    tail = stream.go_to(b"w2999.")
    assert tail.has_thought()
    stream.read_to(None)
    assert tail.decoded_frames < 300
    assert tail.part is Part.TEXT


@pytest.mark.parametrize(
    "tokens",
    [
        tokens_of(TEXT, "<think>", "\n\n", "</think>", "\n\n", "Yes"),
        tokens_of(TEXT, "<think>\n\n</think>\n\nYes"),
        tokens_of(TEXT, "</", "think", ">", "Yes"),
        tokens_of(THINKING, "\n\n") + tokens_of(TEXT, "Yes"),
        tokens_of(TEXT, "I", " think", " that", " <think>", ' "reasoning":"', " is", " a", " tag"),
        tokens_of(TEXT, "<", "html", ">", " think"),
    ],
)
def test_an_empty_block_or_talk_of_thinking_is_no_thinking(tokens):
    tail = Stream(CHAT, tokens).go_to()
    assert not tail.has_thought()
    assert tail.part is Part.TEXT


@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
def test_a_loop_is_seen_and_so_is_its_end(dialect):
    kind = THINKING if dialect.thinks else TEXT
    loop = tokens_of(kind, " Wait", ",", " let", " me", " check", " again", ".") * 60
    stream = Stream(dialect, counting(kind, 9) + loop + tokens_of(kind, "", " Done") + counting(TEXT, 9))
    assert not stream.read_to(b"w8.").is_looping
    for _ in range(50):
        stream.go_to(b"again")
    assert stream.read_to(b"again").is_looping
    assert not stream.read_to(b"Done").is_looping


@pytest.mark.parametrize("dialect", THINKERS, ids=str)
def test_the_part_is_known_from_a_few_frames(dialect):
    tail = Stream(dialect, counting(THINKING, 100, "t") + counting(TEXT, 100), keeps_all=False).skip_to(
        b"w50."
    )
    assert not tail.wants_frames
    assert (tail.part, tail.thought) == (Part.TEXT, True)
    assert tail.decoded_frames < 10


def test_large_chunks_are_not_hoarded_and_still_show_a_tag_and_a_loop():
    tokens = tokens_of(TEXT, "<think>", *[" so on"] * 3000, "</think>", *[" and on"] * 9000)
    frames, tail = CHAT.frames(Run(tokens)), Stream(CHAT, []).tail
    for end in range(100, len(frames), 100):
        tail.add(b"".join(frames[end - 100 : end]), end)
    before = tail.decoded_frames
    tail.catch_up(b"", end)
    assert tail.decoded_frames - before < 1000
    assert (tail.part, tail.since_frames, tail.is_looping) == (Part.TEXT, 3002, True)


@pytest.mark.parametrize("cut", [b'"</"', b'"think"'])
def test_a_look_in_the_middle_of_a_tag_does_not_lose_it(cut):
    stream = Stream(CHAT, tokens_of(TEXT, "<think>", "Hm", "</", "think", ">") + counting(TEXT, 50))
    for marker in (cut, b"w40."):
        stream.skip_to(marker)
    assert (stream.tail.part, stream.tail.thought) == (Part.TEXT, True)


def test_thinking_that_the_prompt_opened_is_known_by_a_recent_closing_tag():
    tokens = counting(TEXT, 1500) + tokens_of(TEXT, "</think>") + counting(TEXT, 200)
    assert (tail := Stream(CHAT, tokens).go_to()).has_thought()
    assert tail.since_frames == pytest.approx(1500, abs=4)


@pytest.mark.parametrize("dialect", [each for each in DIALECTS if each.calls_tools], ids=str)
def test_a_call_is_seen_from_its_middle(dialect):
    call = tokens_of("write", '{"text":"', *"abcdefgh", "middle", '"}')
    assert Stream(dialect, counting(TEXT, 50) + call, keeps_all=False).skip_to(b"middle").part is Part.CALL


def test_a_tail_that_let_frames_go_finds_a_loop_from_the_first_look_on():
    stream = Stream(
        CHAT, tokens_of(TEXT, *[" and on"] * 200, " look", *[" and on"] * 200, ""), keeps_all=False
    )
    assert not stream.read_to(b"look").is_looping
    assert stream.read_to(None).is_looping


def test_frames_that_end_in_carriage_returns_or_make_no_sense_do_no_harm():
    stream = Stream(CHAT, counting(THINKING, 3), lambda frame: frame.replace(b"\n", b"\r\n"))
    stream.tail.add(b': {\n\ndata: {"choices": [7]}\n\ndata: [{}]\n\ndata: {\xff\n\n', 0)
    assert stream.read_to(b"w2.").part is Part.THINKING


@pytest.mark.parametrize(
    "reply, shows",
    [
        ({"message": {"content": "Yes", "thinking": "Hm"}}, True),
        ({"choices": [{"message": {"reasoning_content": "\nHm"}}]}, True),
        ({"content": [{"type": "thinking", "thinking": "Hm"}]}, True),
        ({"output": [{"type": "reasoning", "summary": []}]}, True),
        ({"usage": {"completion_tokens_details": {"reasoning_tokens": 300}}}, True),
        ({"response": "<think>\nHm\n</think>\nYes"}, True),
        ({"response": "Hm\n</think>\nYes"}, True),
        ({"response": "<think>\n\n</think>\nYes"}, False),
        ({"choices": [{"message": {"reasoning": "\n\n", "content": 'I think "thinking":"so"'}}]}, False),
        ({"reasoning": {"effort": None}, "usage": {"reasoning_tokens": 0}}, False),
    ],
)
def test_an_unstreamed_reply_shows_whether_it_thought(reply, shows):
    encoded = json.dumps(reply).encode()
    assert shows_thinking(encoded) is shows
    assert shows_thinking(encoded.replace(b"<", b"\\u003c").replace(b">", b"\\u003e")) is shows
