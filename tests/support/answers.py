"""Reads an answer as a strict client of its API would, and asserts the API's rules on the way."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

from tests.support.dialects import PROMPT_TOKENS, TEXT, THINKING, joined


@dataclass
class Answer:
    thinking: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # each with its name and its arguments
    usage: tuple | None = None  # tokens read and written
    hit_limit: bool = False


def answer_of(tokens):
    names = dict.fromkeys(token.kind for token in tokens if token.kind not in (THINKING, TEXT))
    calls = [(name, json.loads(joined(tokens, name))) for name in names]
    return Answer(joined(tokens, THINKING), joined(tokens, TEXT), calls, (PROMPT_TOKENS, len(tokens)))


def read_stream(path, content):
    if path.startswith("/api/"):
        return _ollama([*map(json.loads, content.splitlines())])
    frames = [frame for frame in content.decode().split("\n\n")[:-1] if not frame.startswith(":")]
    if path.endswith("/completions"):
        assert frames.pop() == "data: [DONE]"
    named = [re.fullmatch(r"(?:event: (.*)\n)?data: (.*)", frame).groups() for frame in frames]
    events = [json.loads(data) for _, data in named]
    assert [name for name, _ in named] == [event.get("type") for event in events]
    readers = {"/v1/messages": _messages, "/v1/responses": _responses, "/completion": _llama_completion}
    return readers.get(path, _choices)(events)


def read_reply(path, reply):
    """An unstreamed one."""
    if path.startswith("/api/"):
        return _ollama([reply])
    if path.endswith("/completions"):
        assert reply["object"] == ("chat.completion" if "chat" in path else "text_completion")
        return _choices([reply])
    if path == "/completion":
        return _llama_completion([reply])
    return _message(reply) if path == "/v1/messages" else _response(reply)


def _ollama(events):
    assert [event["done"] for event in events] == [False] * (len(events) - 1) + [True]
    turns, last = [event.get("message", event) for event in events], events[-1]
    calls = [call["function"] for turn in turns for call in turn.get("tool_calls", ())]
    return Answer(
        "".join(turn.get("thinking", "") for turn in turns),
        "".join(turn.get("content") or turn.get("response", "") for turn in turns),
        [(call["name"], call["arguments"]) for call in calls],
        (last.get("prompt_eval_count"), last["eval_count"]),
        last["done_reason"] == "length",
    )


def _llama_completion(events):
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    last = events[-1]
    usage = _checked_usage(last["tokens_evaluated"], last["tokens_predicted"], {}, last.get("timings"))
    return Answer("", "".join(event["content"] for event in events), [], usage, last["stop_type"] == "limit")


def _choices(events):
    assert len({(event["id"], event["created"], event["object"]) for event in events}) == 1
    choices = [choice for event in events for choice in event["choices"]]
    assert [bool(choice["finish_reason"]) for choice in choices] == [False] * (len(choices) - 1) + [True]
    turns = [
        choice.get("delta", choice.get("message", {"content": choice.get("text")})) for choice in choices
    ]
    assert ["role" in turn for turn in turns] == ["text" not in choices[0]] + [False] * (len(turns) - 1)
    calls = []
    for call in (call for turn in turns for call in turn.get("tool_calls", ())):
        if "id" in call:
            assert call.get("index", len(calls)) == len(calls)
            calls.append([call["function"]["name"], ""])
        calls[call.get("index", -1)][1] += call["function"]["arguments"]
    fields = {key for turn in turns for key in turn if key.startswith("reasoning")}
    assert len(fields) <= 1
    usage, last = events[-1].get("usage"), events[-1]
    return Answer(
        "".join(turn.get(key, "") for turn in turns for key in fields),
        "".join(turn.get("content") or "" for turn in turns),
        [(name, json.loads(arguments)) for name, arguments in calls],
        usage
        and _checked_usage(usage["prompt_tokens"], usage["completion_tokens"], usage, last.get("timings")),
        choices[-1]["finish_reason"] == "length",
    )


def _checked_usage(read, written, usage, timings=None):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    assert usage.get("total_tokens", read + written) == read + written
    assert details.get("cached_tokens", 0) <= read
    assert not timings or (timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]) == (
        read,
        written,
    )
    return read, written


def _messages(events):
    start, *middle, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    blocks, still_open = [], set()
    for event in middle:
        index = event["index"]
        if event["type"] == "content_block_start":
            assert index == len(blocks)
            blocks.append(defaultdict(str, event["content_block"]))
            still_open.add(index)
        elif event["type"] == "content_block_stop":
            still_open.remove(index)
        else:
            (key,) = event["delta"].keys() - {"type"}
            kind = {"signature": THINKING, "partial_json": "tool_use"}.get(key, key)
            assert index in still_open and blocks[index]["type"] == kind
            blocks[index][key] += event["delta"][key]
    assert not still_open
    content = [block | {"input": json.loads(block.get("partial_json", "{}"))} for block in blocks]
    return _message(
        {"content": content, "usage": start["message"]["usage"] | ending["usage"]} | ending["delta"]
    )


def _message(message):
    blocks, usage = message["content"], message["usage"]
    return Answer(
        *("".join(block[kind] for block in blocks if block["type"] == kind) for kind in (THINKING, TEXT)),
        [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"],
        (usage["input_tokens"] + usage.get("cache_read_input_tokens", 0), usage["output_tokens"]),
        message["stop_reason"] == "max_tokens",
    )


_ITEM_EVENTS = re.compile(
    r"output_item.added "
    r"(content_part.added (output_text.delta )*output_text.done content_part.done "
    r"|(reasoning_\w*text.delta )*(reasoning_\w*text.done )?"
    r"|(function_call_arguments.delta )*(function_call_arguments.done )?)"
    r"output_item.done "
)


def _responses(events):
    if "sequence_number" in events[0]:
        assert [event["sequence_number"] for event in events] == [*range(len(events))]
    whole = [event for event in events if "response" in event]
    assert len({event["response"]["id"] for event in whole}) == 1
    assert re.fullmatch(r"created (in_progress )?(completed|incomplete) ", _names(whole))
    assert (events[0], events[-1]) == (whole[0], whole[-1])
    by_item = defaultdict(list)
    for event in (event for event in events if "response" not in event):
        by_item[event.get("item_id") or event["item"].get("id") or event["item"]["call_id"]].append(event)
    output = events[-1]["response"]["output"]
    for index, (own, item) in enumerate(zip(by_item.values(), output, strict=True)):
        assert _ITEM_EVENTS.fullmatch(_names(own)), _names(own)
        assert {event.get("output_index", index) for event in own} == {index}
        assert own[-1]["item"] == item
        assert "".join(event.get("delta", "") for event in own) == _words_in(item)
        assert all(event["text"] == _words_in(item) for event in own if "text" in event)
    return _response(events[-1]["response"])


def _names(events):
    return "".join(event["type"].removeprefix("response.") + " " for event in events)


def _words_in(item):
    parts = item.get("summary") or item.get("content") or ()
    return item.get("arguments", "".join(part["text"] for part in parts))


def _response(response):
    items, usage = response["output"], response.get("usage")
    return Answer(
        *(
            "".join(_words_in(item) for item in items if item["type"] == kind)
            for kind in ("reasoning", "message")
        ),
        [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"],
        usage and _checked_usage(usage["input_tokens"], usage["output_tokens"], usage),
        response["status"] == "incomplete",
    )
