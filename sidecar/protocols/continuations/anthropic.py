"""Anthropic's Messages API. A resumed attempt's words go into the block that the client has open."""

from collections.abc import Iterator

from sidecar.protocols.continuations.assembly import Assembly, Joined
from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.continuations.chat_form import assistant_turn, chat_form, text_in, tool_call
from sidecar.protocols.continuations.counts import move_tokens, with_lower_limits
from sidecar.protocols.continuations.events import NamedSse, encoded
from sidecar.protocols.continuations.turns import takes_a_turn, with_turn
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, json_object, objects_in, section, text_of

_PROMPT_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_WORDS = ("thinking", "text")  # each is a type of block, and the field that holds its words


class MessagesContinuation(Continuation):
    format = NamedSse()
    call_marker = b'"tool_use"'

    def __init__(self) -> None:
        super().__init__()
        self._has_begun = False
        self._blocks = 0
        self._open: dict[str, object] = {}  # the index of each block of words that has yet to stop, by type
        self._indexes: dict[str, int] = {}  # the client's, by the attempt's, for its other blocks

    def fits(self, body: Json) -> bool:
        is_the_clients = all(tool.get("type") in (None, "custom") for tool in objects_in(body, "tools"))
        return takes_a_turn(body) and is_the_clients and not body.get("mcp_servers")

    def resumed(self, body: Json, words: Words) -> Json:
        resumed = with_turn(body, Words(text=words.text), "")
        if words.thinking:
            turn = resumed["messages"][-1]
            text = [{"type": "text", "text": turn["content"]}] if turn["content"] else []
            turn["content"] = [{"type": "thinking", "thinking": words.thinking, "signature": ""}, *text]
        return with_lower_limits(resumed, self.earlier_tokens, "max_tokens")

    def as_chat(self, body: Json) -> Json:
        turns = [turn for message in body["messages"] for turn in _turns(message)]
        tools = [each | {"parameters": each.get("input_schema")} for each in objects_in(body, "tools")]
        is_off = section(body, "thinking").get("type") == "disabled"
        effort = "none" if is_off else section(body, "output_config").get("effort")
        return chat_form(body, text_in(body.get("system")), turns, tools, effort)

    def without_thinking(self, body: Json) -> Json:
        return body | {"thinking": {"type": "disabled"}}

    def assembly(self) -> Assembly:
        return _Assembly()

    def closing(self, last_frames: bytes) -> bytes:
        def events() -> Iterator[Json]:
            if not self.finished:
                yield from self._stop_open_blocks()
                delta = {"stop_reason": "max_tokens", "stop_sequence": None}
                yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": self.tokens}}
            yield {"type": "message_stop"}

        return b"" if b'"message_stop"' in last_frames else self._written(events())

    def piece_of(self, event: Json) -> Piece:
        delta, block = section(event, "delta"), section(event, "content_block")
        ends, calls_tool = event.get("type") == "message_delta", block.get("type") not in (None, *_WORDS)
        words = text_of(delta, "text"), text_of(delta, "thinking")
        return Piece(*words, ends, calls_tool)

    def _note(self, event: Json, piece: Piece) -> None:
        match event.get("type"):
            case "message_start":
                self._has_begun = True
            case "content_block_start":
                self._blocks += 1
                if (kind := section(event, "content_block").get("type")) in _WORDS:
                    self._open[kind] = event.get("index")
            case "content_block_stop":
                self._open = {kind: each for kind, each in self._open.items() if each != event.get("index")}

    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        for kind, added in zip(_WORDS, words, strict=True):
            if added:
                yield from self._write(kind, added)
        index = str(event.get("index"))
        if self.piece_of(event).calls_tool:
            yield from self._stop_open_blocks()
            self._indexes[index] = self._blocks
        if "index" in event:
            if index in self._indexes:
                yield event | {"index": self._indexes[index]}
        elif event.get("type") == "message_delta":
            yield from self._stop_open_blocks()
            move_tokens(section(event, "usage"), self.earlier_tokens, "output_tokens", *_PROMPT_FIELDS)
            yield event
        elif not (self._has_begun and event.get("type") == "message_start"):
            yield event

    def _write(self, kind: str, added: str) -> Iterator[Json]:
        if kind not in self._open:
            yield from self._stop_open_blocks()
            block = {"type": kind, kind: ""}
            yield {"type": "content_block_start", "index": self._blocks, "content_block": block}
        yield _delta(self._open[kind], kind, added)

    def _stop_open_blocks(self) -> Iterator[Json]:
        for kind, index in list(self._open.items()):
            if kind == "thinking":
                yield _delta(index, "signature", "")
            yield {"type": "content_block_stop", "index": index}


def _delta(index: object, kind: str, added: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", kind: added}}


def _turns(message: Json) -> Iterator[Json]:
    blocks = objects_in(message, "content")
    for result in (each for each in blocks if each.get("type") == "tool_result"):
        content = text_in(result.get("content"))
        yield {"role": "tool", "tool_call_id": text_of(result, "tool_use_id"), "content": content}
    text = text_in(message.get("content"))
    if message.get("role") == "assistant":
        calls = [
            tool_call(text_of(each, "id"), text_of(each, "name"), encoded(section(each, "input")).decode())
            for each in blocks
            if each.get("type") == "tool_use"
        ]
        yield assistant_turn(Words("".join(text_of(each, "thinking") for each in blocks), text), calls)
    elif text or not blocks:
        yield {"role": message.get("role"), "content": text}


class _Assembly(Assembly):
    def __init__(self) -> None:
        super().__init__(NamedSse())
        self._message, self._usage = Joined(), Joined()
        self._words = {
            kind: Joined(kind) for kind in _WORDS
        }  # unstreamed, each is one block, before any call
        self._blocks: dict[str, Joined] = {}  # by index

    def _add(self, event: Json) -> None:
        delta, index = section(event, "delta"), str(event.get("index"))
        if block := section(event, "content_block"):
            kind = text_of(block, "type")
            self._blocks[index] = self._words[kind] if kind in _WORDS else Joined("partial_json")
            self._blocks[index].add(block)
        elif index in self._blocks:
            self._blocks[index].add({key: value for key, value in delta.items() if key != "type"})
        else:
            self._message.add(section(event, "message") | delta)
            self._usage.add(section(section(event, "message") or event, "usage"))

    def _reply(self) -> Json:
        in_order = dict.fromkeys([*self._words.values(), *self._blocks.values()])
        blocks = [block for each in in_order if (block := each.whole())]
        for block in blocks:
            if block.get("type") == "tool_use":
                block["input"] = json_object(text_of(block, "partial_json").encode()) or {}
                block.pop("partial_json", None)
        return self._message.whole() | {"content": blocks, "usage": self._usage.whole()}
