"""What a converter yields, and the shapes that several sources share."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # as in OpenAI's chat API, with a string for its content
Tool = dict[str, Any]


@dataclass(frozen=True)
class Step:
    """An answer's place in an agent's run."""

    run: str
    subject: str  # runs on one subject are one group, whatever their first words
    index: int
    count: int
    gap_s: float | None


@dataclass(frozen=True)
class Answer:
    task: str
    model: str
    messages: Sequence[Message]
    text: str
    thinking: str = ""
    tools: Sequence[Tool] = ()
    step: Step | None = None
    hidden_tokens: int = 0  # of thinking that is not shown, as its provider counted it


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def request(prompt: str, system: str | None = None) -> list[Message]:
    return [message("system", system), message("user", prompt)] if system else [message("user", prompt)]


def call_text(name: str, arguments: object) -> str:
    """A tool call, about as a model writes it."""
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def replies(task: str, model: str, chat: Sequence[Message]) -> Iterator[Answer]:
    """An answer for each of the assistant's turns."""
    for index, turn in enumerate(chat):
        if turn["role"] == "assistant":
            yield Answer(task, model, chat[:index], turn["content"])


def split_thinking(text: str) -> tuple[str, str]:
    """The thinking and the answer. Text that was cut off before its closing tag is all thinking."""
    if "think>" not in text:
        return "", text
    thinking, _, answer = text.replace("<think>", "", 1).partition("</think>")
    return thinking.strip(), answer.strip()
