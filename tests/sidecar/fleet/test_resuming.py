import pytest

from sidecar.engines.resumption import continues

PROMPT = "<user>Hi<assistant>"


@pytest.mark.parametrize(
    ("added", "thinking", "text", "expected"),
    [
        ("Once", "", "Once", True),
        ("Once<end>", "", "Once", False),
        ("<think></think>Once", "", "Once", False),
        ("<think>\nHmm", "Hmm", "", True),
        ("Hmm", "Hmm", "", True),
        ("<think>Hmm</think>", "Hmm", "", False),
        ("<think>\nHmm\n</think>\n\nOnce", "Hmm\n", "Once", True),
        ("[THINK]Hmm[/THINK]Once", "Hmm", "Once", True),
        ("Once", "Hmm", "Once", False),
        ("<think>HmmOnce", "Hmm", "Once", False),
        ("<think>Hmm</think><end><assistant>Once", "Hmm", "Once", False),
        ("<|channel|>analysis<|message|>Hmm", "Hmm", "", True),
        ("Hmm<|end|><|start|>assistant<|channel|>final<|message|>Once", "Hmm", "Once", True),
    ],
)
def test_only_the_answer_so_far_may_follow_the_prompt(added, thinking, text, expected):
    assert continues(PROMPT, PROMPT + added, thinking, text) is expected
