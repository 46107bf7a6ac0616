import json

import pytest

from predictor import Prompt, Turn
from predictor.history import Action, history_of
from sidecar.protocols import read_prompt

STEPS = [("Read", 20, "a" * 900), ("Edit", 2000, "Done."), ("read_file", 30, "b" * 800)]
TASK = {"role": "user", "content": "Fix the build."}


def arguments(chars):
    return {"text": "x" * chars}


def chat(tool, chars, result):
    call = {"function": {"name": tool, "arguments": json.dumps(arguments(chars))}}
    return [
        {"role": "assistant", "content": "Next.", "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]


def messages(tool, chars, result, **more):
    answer = [
        {"type": "text", "text": "Next."},
        {"type": "tool_use", "name": tool, "input": arguments(chars)},
    ]
    return [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [{"type": "tool_result", "content": result, **more}]},
    ]


def responses(tool, chars, result):
    return [
        {"role": "assistant", "content": [{"type": "output_text", "text": "Next."}]},
        {"type": "function_call", "name": tool, "arguments": json.dumps(arguments(chars))},
        {"type": "function_call_output", "output": result},
    ]


def history(body):
    prompt = read_prompt(body)
    return history_of(prompt, prompt.turns[-1].text.lower())


@pytest.mark.parametrize(
    ("form", "field", "system"),
    [
        (chat, "messages", {}),
        (messages, "messages", {"system": "Be good."}),
        (responses, "input", {"instructions": "Be good."}),
    ],
)
def test_a_run_reads_alike_in_every_api(form, field, system):
    found = history({field: [TASK, *(item for step in STEPS for item in form(*step))], **system})
    assert (found.action, found.steps_since_words, found.writes) == (Action.READ, 3, 1)
    assert (found.results, found.results_chars, found.action_failed) == (1, 800, False)
    assert found.second_last_answer_chars == pytest.approx(2000, rel=0.05)
    assert found.after_like_ask_chars == pytest.approx(2000, rel=0.05)  # it followed 900 characters


def test_it_recalls_what_followed_the_same_tool():
    steps = [*STEPS[:2], STEPS[0]]
    found = history({"messages": [TASK, *(item for step in steps for item in chat(*step))]})
    assert found.after_same_tool_chars > 2000 > 4 * found.typical_answer_chars


@pytest.mark.parametrize(
    ("step", "failed"),
    [
        (chat("Bash", 9, "3 passed"), False),
        (chat("Bash", 9, "Traceback (most recent call last):"), True),
        (chat("Bash", 9, "exit code: 2"), True),
        (chat("Bash", 9, "exit code: 0"), False),
        (messages("Bash", 9, "No.", is_error=True), True),
    ],
)
def test_it_sees_a_tool_fail(step, failed):
    assert history({"messages": [TASK, *step]}).action_failed is failed


def test_a_command_in_the_text_is_an_action_and_plain_chat_is_none():
    def action(answer):
        return history_of(
            Prompt([Turn("user", "Go"), Turn("assistant", answer), Turn("user", "ok")]), ""
        ).action

    assert action("I will look.\n```bash\ncd src && grep -r x .\n```") is Action.SEARCH
    assert action("Use grep for that.") is Action.NONE
