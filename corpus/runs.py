"""Turns an agent's transcript into an answer for each step."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from corpus.answers import Answer, Message, Step, Tool, call_text, message
from corpus.scrubbing import scrub

MAX_RESULT_CHARS = 6_000
# Each step repeats all before it, so a run's rows grow with the square of its length.
MAX_RUN_CHARS = 100_000


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: object


@dataclass
class Turn:
    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    thinking: str = ""
    hidden_tokens: int = 0
    model: str | None = None  # only if a model wrote it
    call_id: str | None = None  # of a tool's result
    timestamp: str | None = None  # when it ended, in ISO 8601

    @property
    def written(self) -> str:
        """Its text and its calls, about as a model writes them."""
        calls = (call_text(call.name, call.arguments) for call in self.calls)
        return "\n".join(filter(None, [self.text, *calls]))


def cut(result: str) -> str:
    result = scrub(result)  # first, since half of a key or an address would match no pattern
    excess = len(result) - MAX_RESULT_CHARS
    return f"{result[:MAX_RESULT_CHARS]}\n[cut: {excess} more characters]" if excess > 0 else result


def steps(
    task: str, run: str, subject: str, turns: Sequence[Turn], tools: Sequence[Tool] = ()
) -> Iterator[Answer]:
    """Yields nothing for a run of one step, or for one that is too long to keep whole."""
    answered = [(index, turn.model) for index, turn in enumerate(turns) if turn.model]
    if len(answered) < 2:
        return
    messages = _messages(turns[: answered[-1][0]])
    if sum(len(each["content"]) for each in messages) > MAX_RUN_CHARS:
        return
    previous = None
    for number, (index, model) in enumerate(answered):
        turn = turns[index]
        step = Step(
            run, subject, number, len(answered), _gap_s(previous, turns[index - 1]) if previous else None
        )
        yield Answer(
            task, model, messages[:index], turn.written, turn.thinking, tools, step, turn.hidden_tokens
        )
        previous = turn


def _messages(turns: Sequence[Turn]) -> list[Message]:
    # Providers' own ids would tell the model's maker.
    ids: dict[str, str] = {}

    def renumbered(call_id: str) -> str:
        return ids.setdefault(call_id, f"call_{len(ids) + 1}")

    messages = []
    for turn in turns:
        each = message(turn.role, cut(turn.text) if turn.role == "tool" else turn.text)
        for call in turn.calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            entry = {"id": renumbered(call.id), "type": "function", "function": function}
            each.setdefault("tool_calls", []).append(entry)
        if turn.call_id:
            each["tool_call_id"] = renumbered(turn.call_id)
        messages.append(each)
    return messages


def _gap_s(answer: Turn, last_input: Turn) -> float | None:
    if not (answer.timestamp and last_input.timestamp):
        return None
    gap = datetime.fromisoformat(last_input.timestamp) - datetime.fromisoformat(answer.timestamp)
    return round(max(gap.total_seconds(), 0), 2)
