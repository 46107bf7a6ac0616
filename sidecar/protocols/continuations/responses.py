"""OpenAI's Responses API. A resumed attempt's words go into the item that the client has open."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sidecar.protocols.continuations.assembly import Assembly
from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.continuations.chat_form import chat_form
from sidecar.protocols.continuations.counts import mend_timings, mend_usage, with_lower_limits
from sidecar.protocols.continuations.events import NamedSse
from sidecar.protocols.continuations.responses_input import input_items, turns_of
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, objects_in, section, text_of

_TEXT, _THINKING, _SUMMARY = (
    f"response.{name}" for name in ("output_text", "reasoning_text", "reasoning_summary_text")
)
_WORDS = ("reasoning", "message")  # the types of item that hold thinking, and text
_OPENINGS = ("response.created", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete")
_FAILED = "response.failed"
_FIRST_ATTEMPTS_FIELDS = ("id", "created_at", "max_output_tokens", "reasoning")
_CLIENTS_TOOLS = ("function", "custom", "namespace")


@dataclass(slots=True)
class _Item:
    """One that the client has been told of."""

    index: int
    fields: Json
    parts: list[str] = field(default_factory=list)
    events: set[str] = field(default_factory=set)  # the types that the client has had of it

    @property
    def is_done(self) -> bool:
        return "response.output_item.done" in self.events

    @property
    def takes_words(self) -> bool:
        return not any(kind.endswith(".done") for kind in self.events)

    @property
    def place(self) -> Json:
        return {"item_id": self.fields.get("id"), "output_index": self.index}

    def unsent(self, events: list[Json]) -> list[Json]:
        return [event for event in events if event["type"] not in self.events]


class ResponsesContinuation(Continuation):
    format = NamedSse()
    call_marker = b'_call"'

    def __init__(self) -> None:
        super().__init__()
        self._first: Json = {}  # the response, as it was opened
        self._items: dict[str, _Item] = {}  # by id
        self._sequence_number: int | None = None  # llama-server numbers nothing
        self._thinks_in = _THINKING

    def fits(self, body: Json) -> bool:
        """Only engines that store no response resume one, so `store` does not matter."""
        if any(map(body.get, ("background", "conversation", "previous_response_id"))):
            return False
        items, tools = input_items(body), objects_in(body, "tools")
        awaits_a_turn = items and (items[-1].get("role") not in (None, "assistant") or "output" in items[-1])
        return bool(awaits_a_turn) and all(tool.get("type") in _CLIENTS_TOOLS for tool in tools)

    def resumed(self, body: Json, words: Words) -> Json:
        items = input_items(body)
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
        turns, effort = list(turns_of(input_items(body))), section(body, "reasoning").get("effort")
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

    def piece_of(self, event: Json) -> Piece:
        kind, added = event.get("type"), text_of(event, "delta")
        return Piece(
            added if kind == f"{_TEXT}.delta" else "",
            added if kind in (f"{_THINKING}.delta", f"{_SUMMARY}.delta") else "",
            ends=kind in _ENDINGS,
            calls_tool=section(event, "item").get("type") not in (None, *_WORDS),
        )

    def _note(self, event: Json, piece: Piece) -> None:
        kind, fields = text_of(event, "type"), section(event, "item")
        self._first = self._first or section(event, "response")
        if isinstance(number := event.get("sequence_number"), int):
            self._sequence_number = number
        if kind == "response.output_item.added":
            self._items.setdefault(_item_id(event), _Item(len(self._items), fields))
        if item := self._items.get(_item_id(event)):
            item.events.add(kind)
            item.fields = fields or item.fields
            item.parts.append(piece.thinking + piece.text)
        if piece.thinking:
            self._thinks_in = kind.removesuffix(".delta")

    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        for each in self._events_for(event, words):
            number = self._sequence_number
            yield each if number is None else each | {"sequence_number": number + 1}

    def _events_for(self, event: Json, words: Words) -> Iterator[Json]:
        kind, piece = text_of(event, "type"), self.piece_of(event)
        if piece.thinking:
            self._thinks_in = kind.removesuffix(".delta")
        for item_type, added in zip(_WORDS, words, strict=True):
            if added:
                yield from self._write(item_type, added)
        if piece.calls_tool and kind == "response.output_item.added":
            yield from self._finish_open_items()
        if piece.calls_tool or "_call" in kind:
            call = self._items.get(_item_id(event))
            yield event | {"output_index": call.index if call else len(self._items)}
        elif piece.ends or kind == _FAILED:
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
        response["output"] = [item.fields for item in self._items.values()]
        mend_usage(section(response, "usage"), self.earlier_tokens, "output_tokens", "input_tokens")

    def _write(self, item_type: str, added: str) -> Iterator[Json]:
        alike = (item for item in self._items.values() if item.fields.get("type") == item_type)
        if (item := next((each for each in alike if each.takes_words), None)) is None:
            yield from self._finish_open_items()
            yield (event := self._new_item(item_type))
            item = self._items[_item_id(event)]
        yield from item.unsent(_part_events(item, "added", ""))
        yield self._words_event(item, "delta") | {"delta": added}

    def _new_item(self, item_type: str) -> Json:
        index, is_text = len(self._items), item_type == "message"
        item_id = f"{'msg' if is_text else 'rs'}_{text_of(self._first, 'id').removeprefix('resp_')}_{index}"
        fields: Json = {"role": "assistant", "content": []} if is_text else {"summary": [], "content": []}
        item = {"id": item_id, "type": item_type, "status": "in_progress", **fields}
        return {"type": "response.output_item.added", "output_index": index, "item": item}

    def _finish_open_items(self) -> Iterator[Json]:
        """An attempt may have broken off between any two of an item's events."""
        for item in self._items.values():
            if item.is_done or item.fields.get("type") not in _WORDS:
                continue
            text = "".join(item.parts)
            if item.fields["type"] == "message":
                whole: Json = {"content": [_text_part(text)]}
            elif self._thinks_in == _SUMMARY:  # Ollama's clients send this back, for it to read
                whole = {"summary": [{"type": "summary_text", "text": text}], "encrypted_content": text}
            else:
                whole = {"content": [{"type": "reasoning_text", "text": text}]}
            words_done = self._words_event(item, "done") | {"text": text}
            yield from item.unsent(
                [*_part_events(item, "added", ""), words_done, *_part_events(item, "done", text)]
            )
            done = item.fields | whole | ({"status": "completed"} if "status" in item.fields else {})
            yield {"type": "response.output_item.done", "output_index": item.index, "item": done}

    def _words_event(self, item: _Item, stage: str) -> Json:
        if item.fields.get("type") == "message":
            return {"type": f"{_TEXT}.{stage}", **item.place, "content_index": 0, "logprobs": []}
        part_index = "summary_index" if self._thinks_in == _SUMMARY else "content_index"
        return {"type": f"{self._thinks_in}.{stage}", **item.place, part_index: 0}


def _item_id(event: Json) -> str:
    """An older llama-server gives a call no other id than its `call_id`."""
    item = section(event, "item")
    return text_of(event, "item_id") or text_of(item, "id") or text_of(item, "call_id")


def _part_events(item: _Item, stage: str, text: str) -> list[Json]:
    """Only a message has a part."""
    event = {"type": f"response.content_part.{stage}", **item.place, "content_index": 0}
    return [event | {"part": _text_part(text)}] if item.fields.get("type") == "message" else []


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class _Assembly(Assembly):
    """The last event holds the whole response."""

    def __init__(self) -> None:
        super().__init__(NamedSse())
        self._response: Json = {}

    def _add(self, event: Json) -> None:
        self._response = section(event, "response") or self._response

    def _reply(self) -> Json:
        return self._response
