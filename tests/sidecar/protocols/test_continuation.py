import json

import pytest

from sidecar.protocols.continuations.anthropic import MessagesContinuation
from sidecar.protocols.continuations.ollama import OllamaChatContinuation


def frame(**message):
    return json.dumps({"message": message}).encode() + b"\n"


def test_an_endless_answer_is_not_kept():
    continuation = OllamaChatContinuation()
    for _ in range(3000):
        continuation.delivered(frame(content="x" * 1000))
    assert (continuation.at_cut_point(), continuation.unpausable) == (False, "context")
    assert len(continuation.words.text) < 10**6


def test_thinking_after_text_cannot_be_resumed():
    continuation = OllamaChatContinuation()
    continuation.delivered(frame(content="Yes") + frame(thinking="Or") + frame(content=" no"))
    assert (continuation.at_cut_point(), continuation.unpausable) == (False, "thinking")


@pytest.mark.parametrize(
    ("next_attempt", "whole"),
    [
        (["\n", "\n", "Two"], "One.\n\nTwo"),
        (["\n\nTwo", "\n"], "One.\n\nTwo\n"),
        (["\n", "\n\n", "Two"], "One.\n\n\nTwo"),
        ([" Two", " more"], "One.\n\nTwo more"),
    ],
)
def test_whitespace_that_the_client_has_is_not_written_twice(next_attempt, whole):
    continuation = OllamaChatContinuation()
    continuation.delivered(frame(content="One.") + frame(content="\n\n"))
    continuation.cut(0.0)
    assert (continuation.words.trimmed().text, continuation.earlier_tokens) == ("One.", 1)
    continuation.expect()
    for text in next_attempt:
        continuation.mend(frame(content=text))
    continuation.catch_up()
    assert continuation.words.text == whole


@pytest.mark.parametrize("count", [3, 3000, 30_000])
def test_frames_that_were_packed_away_come_back_in_order(count):
    continuation = OllamaChatContinuation()
    continuation.delivered(frame(thinking="Well"))
    for number in range(count):
        continuation.delivered(frame(content=f" {number}"))
    assert continuation.thinks()
    continuation.catch_up()
    assert (continuation.words.text.split(), continuation.tokens) == (list(map(str, range(count))), count + 1)


def test_thinking_and_text_each_have_their_own_whitespace():
    continuation = OllamaChatContinuation()
    continuation.delivered(frame(thinking="Well") + frame(thinking="\n") + frame(content="\n\n"))
    continuation.cut(0.0)
    continuation.expect()
    continuation.mend(frame(thinking="\n") + frame(content="\n\n") + frame(content="Yes"))
    assert continuation.words == ("Well\n", "\n\nYes")


def test_the_answer_so_far_is_not_counted_as_cached_prompt():
    continuation = MessagesContinuation()
    continuation.earlier_tokens = 10
    usage = {"input_tokens": 1, "cache_read_input_tokens": 29, "output_tokens": 5}
    mended = continuation.mend(
        b"data: %b\n\n" % json.dumps({"type": "message_delta", "usage": usage}).encode()
    )
    usage = json.loads(mended.partition(b"data:")[2])["usage"]
    assert usage == {"input_tokens": 0, "cache_read_input_tokens": 20, "output_tokens": 15}
