"""Joins the parts of a paused or broken answer into one stream. Each API that can be resumed has a subclass.

It sees every frame that the client is given. It packs them away, and decodes them only when asked or
when thousands have piled up, so a stream that is never paused costs almost nothing.
"""

import copy
import json
import re
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import orjson

from sidecar.protocols.reading import Json, as_json, json_object, positive_count
from sidecar.protocols.unpausable import Unpausable

_PACK_BYTES, _MAX_PACKS = 2**15, 16  # decoding them all holds the loop for some 10 ms
_MAX_KEPT_CHARS = 2**19  # a server that shifts its context can go on for ever
_SAFE_DEPTH = 250  # orjson reads deeper nesting than it writes
_FIRST_FRAMES_BYTES = 2048
_THINKING = re.compile(rb'"(?:thinking|reasoning|reasoning_content)": ?"[^"]')


@dataclass(slots=True)
class Piece:
    """What one frame adds to the answer."""

    text: str = ""
    thinking: str = ""
    ends: bool = False
    calls_tool: bool = False
    fails: bool = False


class Continuation(ABC):
    def __init__(self) -> None:
        self.text = ""
        self.thinking = ""
        self.frames = 0  # that held text or thinking
        self.final = False  # there will be no more cut points
        self.finished = False  # the client has been told why the answer ended
        self.unpausable: Unpausable | None = None  # why not, unless the answer is simply over
        self.earlier_tokens = 0  # sent before the current attempt
        self.earlier_decode_s = 0.0
        self._frames_at_cut = 0
        self._blank_frames = 0  # at the end, holding only whitespace
        self._repeat = ""  # whitespace that the client has, and that this attempt is likely to write again
        self._packs: list[bytes] = []  # undecoded too, and a twentieth of the size
        self._undecoded = bytearray()

    def delivered(self, frames: bytes) -> None:
        if not self.final:
            self._undecoded += frames
            if len(self._undecoded) > _PACK_BYTES:
                self._pack()

    def _pack(self) -> None:
        self._packs.append(zlib.compress(self._undecoded, 1))
        self._undecoded = bytearray()
        if len(self._packs) > _MAX_PACKS:
            self._take_in(zlib.decompress(self._packs.pop(0)))

    def catch_up(self) -> None:
        """Brings the public fields up to date."""
        frames = b"".join([*map(zlib.decompress, self._packs), self._undecoded])
        self._packs, self._undecoded = [], bytearray()
        self._take_in(frames)

    def _take_in(self, frames: bytes) -> None:
        for frame in self._split(frames):
            if self.final:
                return
            event = self._decode(frame)
            piece = None if event is None else self._piece(event)
            self.unpausable = self._unpausable_after(piece)
            if piece:
                self._add(piece)
            self.final = piece is None or piece.ends or piece.fails or self.unpausable is not None

    @property
    def tokens(self) -> int:
        """Sent so far. Those of the current attempt are counted by frames, and a frame may hold several."""
        return self.earlier_tokens + self.frames - self._frames_at_cut

    def thinks(self) -> bool:
        """Whether the answer began with thinking, without decoding it."""
        first = zlib.decompress(self._packs[0]) if self._packs else self._undecoded
        return bool(self.thinking or _THINKING.search(first, 0, _FIRST_FRAMES_BYTES))

    def at_cut_point(self) -> bool:
        """Whitespace that ends a prompt is tokenised differently from the same whitespace in an answer."""
        self.catch_up()
        last = (self.text or self.thinking)[-1:]
        return not self.final and last not in ("", "\ufffd") and not last.isspace()

    def cut(self, decode_s: float) -> None:
        """Ends an attempt. The next goes on from the last cut point, and writes later whitespace again."""
        self.catch_up()
        self.earlier_tokens = max(self.tokens - self._blank_frames, 0)
        self._frames_at_cut = self.frames - self._blank_frames
        self.earlier_decode_s += decode_s
        latest = self.text or self.thinking
        self._repeat = latest[len(latest.rstrip()) :]

    def back_at_cut_point(self) -> Self:
        """A copy without the trailing whitespace: what the next attempt goes on from."""
        cut_point = copy.copy(self)
        cut_point.text = self.text.rstrip()
        cut_point.thinking = self.thinking if cut_point.text else self.thinking.rstrip()
        return cut_point

    def resumed(self, body: Json, padding: str = "") -> Json:
        """The request that goes on from the text so far. Key order is kept, since it can shape the prompt."""
        messages = list(body["messages"])
        # Engines refuse, or mangle, two assistant turns in a row.
        opening = messages.pop()["content"] if messages[-1].get("role") == "assistant" else ""
        turn = {"role": "assistant", "content": opening + self.text + (padding if self.text else "")}
        if self.thinking:
            turn[self._thinking_field()] = self.thinking + ("" if self.text else padding)
        return self._with_limit_lowered(body | {"messages": [*messages, turn]})

    def mend(self, frames: bytes) -> bytes:
        """Makes a resumed attempt's whole frames read as the first attempt's."""
        mended = []
        for frame in self._split(frames):
            event = self._decode(frame)
            if event is None:
                mended.append(frame)
            elif self._mend(event):
                if self._repeat:
                    self._drop_repeat(self._delta(event))
                mended.append(self._encode(event))
        return b"".join(mended)

    def _add(self, piece: Piece) -> None:
        self.text += piece.text
        self.thinking += piece.thinking
        self.finished = piece.ends and not piece.fails
        if added := piece.text + piece.thinking:
            self.frames += 1
            self._blank_frames = self._blank_frames + 1 if added.isspace() else 0

    def _drop_repeat(self, delta: Json) -> None:
        field = "content" if text_of(delta, "content") else self._thinking_field()
        if not (rest := text_of(delta, field)):
            return
        while rest and self._repeat.startswith(rest[0]):
            rest, self._repeat = rest[1:], self._repeat[1:]
        if rest and self._repeat:  # it went another way, and the client already has a gap between the words
            rest, self._repeat = rest.lstrip(" "), ""
        delta[field] = rest

    def _unpausable_after(self, piece: Piece | None) -> Unpausable | None:
        if piece is None:  # we no longer know what the client holds
            return Unpausable.API
        if piece.calls_tool:
            return Unpausable.TOOLS
        if piece.thinking and self.text:  # a turn has one place for thinking, before its text
            return Unpausable.THINKING
        return Unpausable.CONTEXT if len(self.text) + len(self.thinking) > _MAX_KEPT_CHARS else None

    def _lowered(self, values: Json, fields: tuple[str, ...]) -> Json:
        """Never to zero, which means no limit to Ollama."""
        limits = {field: limit for field in fields if (limit := positive_count(values.get(field)))}
        return values | {field: max(limit - self.earlier_tokens, 1) for field, limit in limits.items()}

    def _move_tokens(self, counts: Json, prompt_field: str, output_field: str) -> None:
        """The last attempt counts the text already sent as prompt."""
        if isinstance(counts.get(prompt_field), int) and isinstance(counts.get(output_field), int):
            counts[prompt_field] = max(counts[prompt_field] - self.earlier_tokens, 0)
            counts[output_field] += self.earlier_tokens

    @abstractmethod
    def closing(self, last_frames: bytes) -> bytes:
        """What a broken stream still lacks, if its answer is finished or has reached its limit."""

    @abstractmethod
    def _delta(self, event: Json) -> Json:
        """The part of the event that holds its text."""

    @abstractmethod
    def _split(self, frames: bytes) -> list[bytes]: ...

    @abstractmethod
    def _decode(self, frame: bytes) -> Json | None: ...

    @abstractmethod
    def _encode(self, event: Json) -> bytes: ...

    @abstractmethod
    def _piece(self, event: Json) -> Piece: ...

    @abstractmethod
    def _mend(self, event: Json) -> bool:
        """Changes the event in place. False drops it."""

    @abstractmethod
    def _thinking_field(self) -> str: ...

    @abstractmethod
    def _with_limit_lowered(self, body: Json) -> Json: ...


def text_of(values: Json, key: str) -> str:
    value = values.get(key)
    return value if isinstance(value, str) else ""


def decode_event(data: bytes) -> Json | None:
    """None unless it is an object that can be encoded again."""
    event = json_object(data)
    return event if len(data) < 2 * _SAFE_DEPTH or as_json(event) else None


def encode_event(event: Json) -> bytes:
    try:
        return orjson.dumps(event)
    except TypeError:  # a count that outgrew 64 bits when the earlier attempts' were added
        return json.dumps(event, separators=(",", ":")).encode()
