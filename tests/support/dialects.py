"""An answer as each engine streams it in each API, after their sources and recordings of them."""

import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.backend import NDJSON, SSE

THINKING, TEXT = "thinking", "text"
PROMPT_TOKENS = 20


class Token(NamedTuple):
    kind: str  # THINKING, TEXT, or the name of the tool whose arguments these are
    text: str


def tokens_of(kind, *texts):
    return [Token(kind, text) for text in texts]


def joined(tokens, kind):
    return "".join(token.text for token in tokens if token.kind == kind)


@dataclass
class Run:
    """One attempt. Its ids are its own."""

    tokens: list
    number: int = 1
    skipped: int = 0  # tokens of the answer that were in its prompt
    written: int | None = None  # if that is not how many `tokens` there are
    prompt: str = ""

    @property
    def counts(self):
        return PROMPT_TOKENS + self.skipped, self.written or len(self.tokens)

    @property
    def parts(self):
        """Each with its kind and its tokens' texts."""
        groups = itertools.groupby(self.tokens, lambda token: token.kind)
        return [(kind, [token.text for token in group]) for kind, group in groups]

    @property
    def calls_tools(self):
        return any(token.kind not in (THINKING, TEXT) for token in self.tokens)

    def id(self, name):
        return f"{name}_{self.number}"


def ollama_chat(run):
    for kind, texts in run.parts:
        if kind in (THINKING, TEXT):
            messages = [{"content" if kind == TEXT else kind: text} for text in texts]
        else:
            messages = [
                {"tool_calls": [{"function": {"name": kind, "arguments": json.loads("".join(texts))}}]}
            ]
        for message in messages:
            yield {"model": "m", "message": {"role": "assistant", "content": ""} | message, "done": False}
    yield {"model": "m", "message": {"role": "assistant", "content": ""}} | _done(run)


def ollama_generate(run):
    for kind, text in run.tokens:
        yield {"model": "m", "response": "", "response" if kind == TEXT else kind: text, "done": False}
    yield {"model": "m", "response": ""} | _done(run)


def _done(run):
    read, written = run.counts
    return {"done": True, "done_reason": "stop", "prompt_eval_count": read, "eval_count": written}


def chat(run, *, llama):
    def chunk(delta, reason=None):
        return envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    envelope = {"id": run.id("chat"), "object": "chat.completion.chunk", "created": run.number, "model": "m"}
    deltas, call_indexes = [{"content": None}] if llama else [], itertools.count()
    for kind, texts in run.parts:
        if kind == TEXT:
            deltas += [{"content": text} for text in texts]
        elif kind == THINKING:
            deltas += [{"reasoning_content": t} if llama else {"content": "", "reasoning": t} for t in texts]
        else:
            index, (first, *rest) = next(call_indexes), texts if llama else ["".join(texts)]
            calls = [{"id": run.id(kind), "type": "function", "function": {"name": kind, "arguments": first}}]
            calls += [{"function": {"arguments": text}} for text in rest]
            deltas += [{"tool_calls": [{"index": index} | call]} for call in calls]
    first, *rest = deltas or [{"content": ""}]
    yield from map(chunk, [{"role": "assistant"} | first, *rest])
    yield chunk({}, "tool_calls" if run.calls_tools else "stop")
    yield envelope | {"choices": []} | _usage(run, llama)
    yield "[DONE]"


def completions(run, *, llama):
    def chunk(text, reason=None):
        return envelope | {"choices": [{"index": 0, "text": text, "finish_reason": reason}]}

    envelope = {"id": run.id("cmpl"), "object": "text_completion", "created": run.number, "model": "m"}
    if not llama:
        envelope["usage"] = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    yield from (chunk(token.text) for token in run.tokens)
    yield from [] if llama else [chunk("", "stop")]
    yield (chunk("", "stop") if llama else envelope | {"choices": []}) | _usage(run, llama)
    yield "[DONE]"


def _usage(run, llama):
    read, written = run.counts
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if not llama:
        return {"usage": usage}
    return {"usage": usage | {"prompt_tokens_details": {"cached_tokens": read - 1}}, "timings": _timings(run)}


def _timings(run):
    read, written = run.counts
    return {"cache_n": read - 1, "prompt_n": 1, "prompt_ms": 1.5, "predicted_n": written, "predicted_ms": 9.5}


def llama_completion(run):
    read, written = run.counts
    for count, token in enumerate(run.tokens, 1):
        yield {"content": token.text, "stop": False, "tokens_predicted": count, "tokens_evaluated": read}
    ending = {"content": "", "stop": True, "tokens_predicted": written, "tokens_evaluated": read}
    yield ending | {"stop_type": "eos", "prompt": run.prompt, "timings": _timings(run)}


def messages(run, *, llama):
    """llama-server stops all of its blocks at the end."""

    def delta(kind, **fields):
        return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", **fields}}

    read, written = run.counts
    usage = {"cache_read_input_tokens": read - 1, "input_tokens": 1} if llama else {"input_tokens": 8}
    message = {"id": run.id("msg"), "type": "message", "role": "assistant", "model": "m", "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 0}}}
    stops = []
    for index, (kind, texts) in enumerate(run.parts):
        if kind in (THINKING, TEXT):
            block, deltas = {"type": kind, kind: ""}, [delta(kind, **{kind: text}) for text in texts]
        else:
            block = {"type": "tool_use", "id": run.id(kind), "name": kind, "input": {}}
            deltas = [
                delta("input_json", partial_json=text) for text in (texts if llama else ["".join(texts)])
            ]
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from deltas
        stops += [delta("signature", signature="")] if llama and kind == THINKING else []
        stops.append({"type": "content_block_stop", "index": index})
        if not llama:
            yield stops.pop()
    yield from stops
    usage = {"output_tokens": written} if llama else {"input_tokens": read, "output_tokens": written}
    reason = "tool_use" if run.calls_tools else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def responses(run, *, llama):
    """llama-server finishes all of its items at the end, and numbers no event."""
    read, written = run.counts
    response = {"id": run.id("resp"), "object": "response", "status": "in_progress", "output": []}
    events = [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]
    output, last = [], []
    for index, (kind, texts) in enumerate(run.parts):
        added, done, streamed, closing = _item(run, kind, texts, llama)
        place = {"output_index": index, "item_id": added["id"]}
        events.append({"type": "response.output_item.added", "output_index": index, "item": added})
        events += [event | place for event in streamed]
        (last if llama else events).extend(event | place for event in closing)
        (last if llama else events).append(
            {"type": "response.output_item.done", "output_index": index, "item": done}
        )
        output.append(done)
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    usage["input_tokens_details"] = {"cached_tokens": read - 1 if llama else 0}
    response = response | {"status": "completed", "output": output, "usage": usage}
    events += [*last, {"type": "response.completed", "response": response}]
    return events if llama else [event | {"sequence_number": number} for number, event in enumerate(events)]


def _item(run, kind, texts, llama):
    """As it is added and as it is done, the events that stream it, and those that close it."""

    def event(name, **fields):
        return {"type": f"response.{name}", **fields}

    whole = "".join(texts)
    if kind == TEXT:
        added = {"id": run.id("msg"), "type": "message", "role": "assistant", "content": []}
        part = {"type": "output_text", "text": whole, "annotations": []}
        streamed = [event("content_part.added", content_index=0, part=part | {"text": ""})]
        streamed += [event("output_text.delta", content_index=0, delta=text) for text in texts]
        closing = [event("output_text.done", content_index=0, text=whole)]
        closing.append(event("content_part.done", content_index=0, part=part))
        return added, added | {"content": [part]}, streamed, closing
    if kind == THINKING:
        added = {"id": run.id("rs"), "type": "reasoning", "summary": []}
        if llama:
            streamed = [event("reasoning_text.delta", content_index=0, delta=text) for text in texts]
            return added, added | {"content": [{"type": "reasoning_text", "text": whole}]}, streamed, []
        streamed = [event("reasoning_summary_text.delta", summary_index=0, delta=text) for text in texts]
        done = added | {"summary": [{"type": "summary_text", "text": whole}], "encrypted_content": whole}
        return added, done, streamed, [event("reasoning_summary_text.done", summary_index=0, text=whole)]
    added = {"id": run.id(f"fc_{kind}"), "type": "function_call", "call_id": run.id(kind), "name": kind}
    streamed = [event("function_call_arguments.delta", delta=text) for text in (texts if llama else [whole])]
    closing = [] if llama else [event("function_call_arguments.done", arguments=whole)]
    return added | {"arguments": ""}, added | {"arguments": whole}, streamed, closing


def unindexed_responses(run):
    """As llama-server sent them until it gained indexes. A call had only a `call_id`."""
    for event in responses(run, llama=True):
        if "call_id" in (item := event.get("item", {})):
            item["call_id"] = item.pop("id")
        yield {key: value for key, value in event.items() if not key.endswith("_index")}


@dataclass(frozen=True)
class Dialect:
    engine: str
    path: str
    events: Callable
    thinks: bool = True
    calls_tools: bool = True
    note: str = ""

    def __str__(self):
        return f"{self.engine} {self.path} {self.note}".strip()

    @property
    def content_type(self):
        return NDJSON if self.path.startswith("/api/") else SSE

    def frames(self, run):
        return [*map(self.frame, self.events(run))]

    def frame(self, event):
        data = event if event == "[DONE]" else json.dumps(event, ensure_ascii=False, separators=(",", ":"))
        if self.content_type == NDJSON:
            return f"{data}\n".encode()
        return ((f"event: {event['type']}\n" if "type" in event else "") + f"data: {data}\n\n").encode()

    def error_frame(self, status, message):
        """None where the engine only ends its stream."""
        if self.engine == "ollama":
            return self.frame({"error": message, "status": status}) if self.content_type == NDJSON else None
        error = {"code": status, "message": message, "type": "server_error"}
        if self.path == "/v1/messages":
            return f"event: error\ndata: {json.dumps(error)}\n\n".encode()
        return self.frame({"error": error})

    def request(self, question, **fields):
        turns = {"messages": [{"role": "user", "content": question}]}
        asks = {"/v1/responses": {"input": question}, "/v1/messages": turns}.get(self.path)
        return {"model": "m"} | (asks or (turns if "chat" in self.path else {"prompt": question})) | fields


def _on_both(path, events, **traits):
    return [
        Dialect(engine, path, functools.partial(events, llama=engine != "ollama"), **traits)
        for engine in ("ollama", "llama.cpp")
    ]


GENERATE = Dialect("ollama", "/api/generate", ollama_generate, calls_tools=False)
DIALECTS = [
    Dialect("ollama", "/api/chat", ollama_chat),
    GENERATE,
    *_on_both("/v1/chat/completions", chat),
    *_on_both("/v1/completions", completions, thinks=False, calls_tools=False),
    Dialect("llama.cpp", "/completion", llama_completion, thinks=False, calls_tools=False),
    *_on_both("/v1/messages", messages),
    *_on_both("/v1/responses", responses),
    Dialect("llama.cpp", "/v1/responses", unindexed_responses, note="unindexed"),
]
