"""Recorded agent and thinking requests, as their clients send them, and what each answer was made of."""

import gzip
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import orjson

from sidecar.engines.base import Call
from sidecar.protocols import Json
from sidecar.protocols.continuations.base import CHAT_PATH


@dataclass(frozen=True, slots=True)
class Step:
    call: Call
    previous: Call | None  # of the same run
    thinking_tokens: int
    text_tokens: float
    call_tokens: float


def _chat(**settings: object) -> Callable[[Json], Call]:
    return lambda row: Call(
        CHAT_PATH, {key: row[key] for key in ("messages", "tools") if key in row} | settings
    )


def _claude_code(row: Json) -> Call:
    """The rows lack its tools' schemas, so one tool stands for them."""
    turns = [{"role": _role(turn), "content": list(_blocks(turn))} for turn in row["messages"]]
    tools = [{"name": "Bash", "input_schema": {"type": "object", "properties": {}}}]
    return Call("/v1/messages", {"messages": turns, "tools": tools, "max_tokens": 32000, "stream": True})


def _role(turn: Json) -> str:
    return "assistant" if turn["role"] == "assistant" else "user"


def _blocks(turn: Json) -> Iterator[Json]:
    if turn["role"] == "tool":
        yield {"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": turn["content"]}
    elif turn["content"]:
        yield {"type": "text", "text": turn["content"]}
    for call in turn.get("tool_calls", ()):
        arguments = {"arguments": call["function"]["arguments"]}  # some were cut short, and are not JSON
        yield {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


# The rows hold no settings. These are the clients' usual ones, or a guess where the client is a script.
CLIENTS = {
    "claude_code_entire": _claude_code,
    "mini_swe_gemini": _chat(temperature=0),
    "livemcp": _chat(),
    "tau2": _chat(temperature=0, tool_choice="auto", seed=300),
    "reasoning_facts": _chat(temperature=0.6),
    "reasoning_physics": _chat(stream=True),
}


def read_steps(directory: Path, name: str) -> list[Step]:
    """The rows hold no answers, but a run's next request has its text and calls. A last answer is text."""
    with gzip.open(directory / f"{name}.jsonl.gz") as lines:
        rows = [orjson.loads(line) for line in lines]
    rows.sort(key=lambda row: (row.get("run", row["id"]), row.get("step", 0)))
    steps = []
    for _, grouped in itertools.groupby(rows, lambda row: row.get("run", row["id"])):
        run, previous = list(grouped), None
        for row, following in zip(run, [*run[1:], run[-1]], strict=True):
            thinking_tokens = min(row.get("thinking_tokens") or 0, row["output_tokens"])
            rest = row["output_tokens"] - thinking_tokens
            in_calls = rest * _share_in_calls(following["messages"][len(row["messages"]) :])
            call = CLIENTS[name](row)
            steps.append(Step(call, previous, thinking_tokens, rest - in_calls, in_calls))
            previous = call
    return steps


def _share_in_calls(later_turns: list[Json]) -> float:
    answer: Json = next((turn for turn in later_turns if turn["role"] == "assistant"), {"content": ""})
    call_chars = sum(len("".join(call["function"].values())) for call in answer.get("tool_calls", ()))
    return call_chars / (call_chars + len(answer["content"])) if call_chars else 0.0
