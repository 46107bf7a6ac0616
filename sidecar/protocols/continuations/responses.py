"""OpenAI's Responses API. A resumed attempt's words go into the item that the client has open."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sidecar.protocols.continuations.assembly import Assembly, reports_an_error
from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.continuations.chat_form import assistant_turn, chat_form, text_in, tool_call
from sidecar.protocols.continuations.counts import mend_timings, mend_usage, with_lower_limits
from sidecar.protocols.continuations.events import NamedSse, objects_in, text_of
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, section

_TEXT, _THINKING, _SUMMARY = (
    f"response.{name}" for name in ("output_text", "reasoning_text", "reasoning_summary_text")
)
_WORDS = ("reasoning", "message")  # the types of item that hold thinking, and text
_OPENINGS = ("response.created", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete")
_FIRST_ATTEMPTS_FIELDS = ("id", "created_at", "max_output_tokens", "reasoning")
_CLIENTS_TOOLS = ("function", "custom", "namespace")


@dataclass(slots=True)
class _Item:
    """One that the client has been told of."""

    index: int
    fields: Json
    parts: list[str] = field(default_factory=list)
    is_done: bool = False

    @property
    def place(self) -> Json:
        return {"item_id": self.fields.get("id"), "output_index": self.index}


class ResponsesContinuation(Continuation):
    format = NamedSse()
    call_marker = b'_call"'

    def __init__(self) -> None:
        super().__init__()
        self._first: Json = {}  # the response, as it was opened
        self._items: list[_Item] = []
        self._sequence_number: int | None = None  # llama-server numbers nothing
        self._thinks_in = _THINKING
        self._indexes: dict[str, int] = {}  # the client's, by the attempt's, for its calls

    def fits(self, body: Json) -> bool:
        """Only engines that store no response resume one, so `store` does not matter."""
        if any(map(body.get, ("background", "conversation", "previous_response_id"))):
            return False
        items, tools = _input_items(body), objects_in(body, "tools")
        awaits_a_turn = items and (items[-1].get("role") not in (None, "assistant") or "output" in items[-1])
        return bool(awaits_a_turn) and all(tool.get("type") in _CLIENTS_TOOLS for tool in tools)

    def resumed(self, body: Json, words: Words) -> Json:
        items = _input_items(body)
        if words.thinking:  # Ollama reads it from the one field, and llama-server from the other
            content = [{"type": "reasoning_text", "text": words.thinking}]
            thinking = {"summary": [], "content": content, "encrypted_content": words.thinking}
            items.append({"type": "reasoning", **thinking})
        if words.text:
            content = [{"type": "output_text", "text": words.text}]
            items.append({"type": "message", "role": "assistant", "content": content})
        return with_lower_limits(body, self.earlier_tokens, "max_output_tokens") | {"input": items}

    def as_chat(self, body: Json) -> Json:
        tools = [each for tool in objects_in(body, "tools") for each in objects_in(tool, "tools") or [tool]]
        turns, effort = list(_turns(_input_items(body))), section(body, "reasoning").get("effort")
        return chat_form(body, text_of(body, "instructions"), turns, tools, effort)

    def without_thinking(self, body: Json) -> Json:
        return body | {"reasoning": {"effort": "none"}}

    def assembly(self) -> Assembly:
        return _Assembly()

    def closing(self, last_frames: bytes) -> bytes:
        response = self._first | {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
        }
        ending = {"type": "response.incomplete", "response": response}
        return b"" if self.finished else self._written(self._mend(ending, Words()))

    def _piece(self, event: Json) -> Piece:
        kind, added = event.get("type"), text_of(event, "delta")
        return Piece(
            added if kind == f"{_TEXT}.delta" else "",
            added if kind in (f"{_THINKING}.delta", f"{_SUMMARY}.delta") else "",
            ends=kind in _ENDINGS,
            calls_tool=section(event, "item").get("type") not in (None, *_WORDS),
            fails=kind == "response.failed" or reports_an_error(event),
        )

    def _note(self, event: Json) -> None:
        kind, item, piece = text_of(event, "type"), section(event, "item"), self._piece(event)
        self._first = self._first or section(event, "response")
        if isinstance(number := event.get("sequence_number"), int):
            self._sequence_number = number
        if kind == "response.output_item.added":
            self._items.append(_Item(len(self._items), item))
        elif kind == "response.output_item.done" and (opened := self._open(item.get("type"))):
            opened.fields, opened.is_done = item, True
        elif piece.thinking and (opened := self._open("reasoning")):
            self._thinks_in = kind.removesuffix(".delta")
            opened.parts.append(piece.thinking)
        elif piece.text and (opened := self._open("message")):
            opened.parts.append(piece.text)

    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        for each in self._events_for(event, words):
            number = self._sequence_number
            yield each if number is None else each | {"sequence_number": number + 1}

    def _events_for(self, event: Json, words: Words) -> Iterator[Json]:
        kind, piece, index = text_of(event, "type"), self._piece(event), str(event.get("output_index"))
        if piece.thinking:
            self._thinks_in = kind.removesuffix(".delta")
        for item_type, added in zip(_WORDS, words, strict=True):
            if added:
                yield from self._write(item_type, added)
        if piece.calls_tool and kind == "response.output_item.added":
            yield from self._finish_open_items()
            self._indexes[index] = len(self._items)
        if piece.calls_tool or "_call" in kind:
            yield event | {"output_index": self._indexes.get(index, len(self._items) - 1)}
        elif piece.ends or piece.fails:
            yield from self._finish_open_items() if piece.ends else ()
            mend_timings(section(event, "timings"), self.earlier_tokens, self.earlier_decode_s)
            self._mend_response(section(event, "response"))
            yield event
        elif kind in _OPENINGS and not self._items and (not self._first or self._is_first(event)):
            yield event

    def _is_first(self, event: Json) -> bool:
        return section(event, "response").get("id") == self._first.get("id")

    def _mend_response(self, response: Json) -> None:
        response |= {key: self._first[key] for key in _FIRST_ATTEMPTS_FIELDS if key in self._first}
        response["output"] = [item.fields for item in self._items]
        mend_usage(section(response, "usage"), self.earlier_tokens, "output_tokens", "input_tokens")

    def _open(self, item_type: object) -> _Item | None:
        unfinished = (item for item in self._items if not item.is_done)
        return next((item for item in unfinished if item.fields.get("type") == item_type), None)

    def _write(self, item_type: str, added: str) -> Iterator[Json]:
        if self._open(item_type) is None:
            yield from self._finish_open_items()
            yield from self._begin_item(item_type)
        yield self._words_event(self._open(item_type) or self._items[-1], "delta") | {"delta": added}

    def _begin_item(self, item_type: str) -> Iterator[Json]:
        index, is_text = len(self._items), item_type == "message"
        item_id = f"{'msg' if is_text else 'rs'}_{text_of(self._first, 'id').removeprefix('resp_')}_{index}"
        fields: Json = {"role": "assistant", "content": []} if is_text else {"summary": [], "content": []}
        item = {"id": item_id, "type": item_type, "status": "in_progress", **fields}
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if is_text:
            place = self._items[-1].place | {"content_index": 0}
            yield {"type": "response.content_part.added", **place, "part": _text_part("")}

    def _finish_open_items(self) -> Iterator[Json]:
        for item in self._items:
            if item.is_done or item.fields.get("type") not in _WORDS:
                continue
            text = "".join(item.parts)
            yield self._words_event(item, "done") | {"text": text}
            if item.fields["type"] == "message":
                place, part = item.place | {"content_index": 0}, _text_part(text)
                yield {"type": "response.content_part.done", **place, "part": part}
                whole: Json = {"content": [part]}
            elif self._thinks_in == _SUMMARY:  # Ollama's clients send this back, for it to read
                whole = {"summary": [{"type": "summary_text", "text": text}], "encrypted_content": text}
            else:
                whole = {"content": [{"type": "reasoning_text", "text": text}]}
            done = item.fields | whole | ({"status": "completed"} if "status" in item.fields else {})
            yield {"type": "response.output_item.done", "output_index": item.index, "item": done}

    def _words_event(self, item: _Item, stage: str) -> Json:
        if item.fields.get("type") == "message":
            return {"type": f"{_TEXT}.{stage}", **item.place, "content_index": 0, "logprobs": []}
        part_index = "summary_index" if self._thinks_in == _SUMMARY else "content_index"
        return {"type": f"{self._thinks_in}.{stage}", **item.place, part_index: 0}


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _input_items(body: Json) -> list[Json]:
    text = text_of(body, "input")
    return [{"type": "message", "role": "user", "content": text}] if text else objects_in(body, "input")


def _turns(items: list[Json]) -> Iterator[Json]:
    """The assistant's thinking, text and calls are items of their own, and make one turn."""
    words, calls = Words(), list[Json]()
    for item in items:
        text = text_in(item.get("content"))
        if item.get("type") == "reasoning":
            words = words._replace(thinking=text or text_of(item, "encrypted_content"))
        elif item.get("role") == "assistant":
            words = words._replace(text=words.text + text)
        elif "name" in item and "call_id" in item and "output" not in item:
            calls.append(tool_call(*(text_of(item, key) for key in ("call_id", "name", "arguments"))))
        else:
            if any(words) or calls:
                yield assistant_turn(words, calls)
            words, calls = Words(), []
            result = {"tool_call_id": text_of(item, "call_id"), "content": text_in(item.get("output"))}
            yield {"role": item["role"], "content": text} if "role" in item else {"role": "tool", **result}
    if any(words) or calls:
        yield assistant_turn(words, calls)


class _Assembly(Assembly):
    """The last event holds the whole response."""

    def __init__(self) -> None:
        super().__init__(NamedSse())
        self._response: Json = {}

    def _add(self, event: Json) -> None:
        self._response = section(event, "response") or self._response

    def _reply(self) -> Json:
        return self._response
