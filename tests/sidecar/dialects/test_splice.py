import json

from sidecar.dialects.ollama_splice import OllamaSplice


def frame(**message):
    return json.dumps({"message": message}).encode() + b"\n"


def test_an_endless_answer_is_not_kept():
    splice = OllamaSplice()
    for _ in range(3000):
        splice.delivered(frame(content="x" * 1000))
    assert (splice.at_seam(), splice.barrier) == (False, "context")
    assert len(splice.text) < 10**6


def test_thinking_after_text_cannot_be_resumed():
    splice = OllamaSplice()
    splice.delivered(frame(content="Yes") + frame(thinking="Or") + frame(content=" no"))
    assert (splice.at_seam(), splice.barrier) == (False, "thinking")
