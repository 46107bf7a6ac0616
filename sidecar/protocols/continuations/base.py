"""What every API's continuation does: follow an answer, ask for its rest, and mend that onto it.

It sees every frame that the client is given, and decodes the first attempt's only when asked about them.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from sidecar.protocols.continuations.assembly import Assembly
from sidecar.protocols.continuations.backlog import Backlog
from sidecar.protocols.continuations.events import EventFormat, Lines, reports_an_error
from sidecar.protocols.continuations.words import OpenThinking, Repeat, Words, overlap
from sidecar.protocols.reading import Json
from sidecar.protocols.unpausable import Unpausable

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"
_MAX_KEPT_CHARS = 2**19  # a server that shifts its context can go on for ever
# No bracket comes straight after punctuation, or after a word that is never a variable's name.
_BEFORE_NO_BRACKET = re.compile(r"(?:[\w)`*][.,:;?!\u3002\uff0c]| (?:the|and|of|is|that|with))\Z")
_THINKING = re.compile(rb'"(?:thinking|reasoning|reasoning_content)": ?"[^"]|"type": ?"reasoning"')


@dataclass(slots=True)
class Piece:
    """What one event adds to the answer."""

    text: str = ""
    thinking: str = ""
    ends: bool = False
    calls_tool: bool = False


class Continuation(ABC):
    format: EventFormat
    call_marker = b""  # in every frame that begins a tool call; text cannot match, as its quotes are escaped
    chat_path = CHAT_PATH  # where `as_chat` can be sent
    takes_generate = False  # `_from_generate` is implemented

    def __init__(self) -> None:
        self.words = Words()
        self.stops: tuple[str, ...] = ()
        self.avoids_brackets = False  # its text is cut only where no bracket will come next
        self.frames = 0  # that held text or thinking
        self.final = False  # there will be no more cut points
        self.finished = False  # the client has been told why the answer ended
        self.unpausable: Unpausable | None = None  # why not, unless the answer is simply over
        self.earlier_tokens = 0  # sent before the current attempt
        self.earlier_decode_s = 0.0
        self._thinking_frames = self._earlier_thinking_frames = 0
        self._frames_at_cut = 0
        self._blank_frames = 0  # at the end, holding only whitespace
        self._repeats = Repeat(), Repeat()  # of thinking, and of text
        self._open_thinking: OpenThinking | None = None
        self._reads_generate = False
        self._backlog = Backlog()
        self._thinking_is_text: bool | None = False  # None until the attempt's first words show

    # Requests

    @abstractmethod
    def fits(self, body: Json) -> bool:
        """Whether `resumed` can be made of it, and would do nothing twice."""

    @abstractmethod
    def resumed(self, body: Json, words: Words) -> Json:
        """The request that goes on from these words. Key order is kept, since it can shape the prompt."""

    def as_chat(self, body: Json) -> Json | None:
        """A chat request that an engine renders as it does this one. None if this one has no turns."""
        return None

    def without_thinking(self, body: Json) -> Json:
        return body

    def streamed(self, body: Json) -> Json:
        """Asks for a stream that holds all of an unstreamed reply."""
        return body | {"stream": True}

    @abstractmethod
    def assembly(self) -> Assembly: ...

    # Following the answer

    def delivered(self, frames: bytes) -> None:
        """For the first attempt. `mend` follows the later ones."""
        if not self.final and (oldest := self._backlog.add(frames)):
            self._take_in(oldest)

    def catch_up(self) -> None:
        """Brings the public fields up to date."""
        self._take_in(self._backlog.drain())

    @property
    def tokens(self) -> int:
        """Sent so far. Those of the current attempt are counted by frames, and a frame may hold several."""
        return self.earlier_tokens + self.frames - self._frames_at_cut

    def thinks(self) -> bool:
        """Whether the answer began with thinking, without decoding it."""
        return bool(self.words.thinking or _THINKING.search(self._backlog.oldest()))

    def split_at_call(self, frames: bytes) -> tuple[bytes, bytes]:
        """The frames before the first tool call, and the rest."""
        if self.call_marker in frames:
            split = self.format.split(frames)
            for place, event in enumerate(map(self.format.decode, split)):
                if event and self.piece_of(event).calls_tool:
                    return b"".join(split[:place]), b"".join(split[place:])
        return frames, b""

    def can_be_cut(self) -> bool:
        """Whether it could go on from its last words. An engine would miss a stop string that spans them."""
        self.catch_up()
        words = self.words.trimmed()
        if self.avoids_brackets and words.text and not _BEFORE_NO_BRACKET.search(words.text[-5:]):
            return False
        latest = words.latest
        return not (self.final or latest.endswith("\ufffd") or any(overlap(latest, s) for s in self.stops))

    def at_cut_point(self) -> bool:
        """Whether it can be cut, with nothing to write again."""
        return self.can_be_cut() and bool(self.words.latest[-1:].strip())

    # Joining the attempts

    def cut(self, decode_s: float) -> None:
        """Ends an attempt. The next goes on from the last cut point, and writes later whitespace again."""
        self.catch_up()
        self.earlier_tokens = max(self.tokens - self._blank_frames, 0)
        self._frames_at_cut = self.frames - self._blank_frames
        self.earlier_decode_s += decode_s
        self._earlier_thinking_frames = self._thinking_frames

    def expect(self, *, closing_tag: str = "", generate: bool = False) -> None:
        """Says how the next attempt will come.

        With `closing_tag` its thinking comes as text, up to that tag. With `generate` it comes from Ollama's
        /api/generate, whatever the client's API.
        """
        words, kept = self.words, self.words.trimmed()
        self._repeats = Repeat(words.thinking[len(kept.thinking) :]), Repeat(words.text[len(kept.text) :])
        self._open_thinking = OpenThinking(closing_tag) if closing_tag else None
        self._reads_generate = generate
        self._thinking_is_text = None if self.words.text.strip() else False

    def mend(self, frames: bytes) -> bytes:
        """Makes a resumed attempt's whole frames read as the first attempt's, and takes them as delivered."""
        if self._reads_generate:
            events = filter(None, map(Lines().decode, frames.splitlines()))
            frames = b"".join(map(self._from_generate, events))
        mended = []
        for frame in self.format.split(frames):
            if (event := self.format.decode(frame)) is None or reports_an_error(event):
                self._take(event)
                mended.append(frame)
            else:
                mended.append(self._written(self._mend(event, self._new_words(self.piece_of(event)))))
        return b"".join(mended)

    @abstractmethod
    def closing(self, last_frames: bytes) -> bytes:
        """What a broken stream still lacks, if its answer is finished or has reached its limit."""

    @abstractmethod
    def piece_of(self, event: Json) -> Piece: ...

    @abstractmethod
    def _note(self, event: Json, piece: Piece) -> None:
        """Remembers what `_mend` needs to know of an event that the client has."""

    @abstractmethod
    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        """The events to send for this one, with `words` for its own. Each is noted as it is given."""

    def _from_generate(self, event: Json) -> bytes:
        """The frames that Ollama would make of one of its own events."""
        raise NotImplementedError

    def _written(self, events: Iterator[Json]) -> bytes:
        frames = []
        for event in events:
            self._take(event)
            frames.append(self.format.encode(event))
        return b"".join(frames)

    def _new_words(self, piece: Piece) -> Words:
        words = Words(piece.thinking, piece.text)
        if self._thinking_is_text is None and any(words):
            # Some parsers start in thinking even if the prompt has closed it, and wait for a tag for ever.
            self._thinking_is_text = bool(words.thinking)
        if self._thinking_is_text:
            words = Words(text=piece.thinking + piece.text)
        elif self._open_thinking:
            split = self._open_thinking.split(piece.text, is_last=piece.ends or piece.calls_tool)
            words = Words(piece.thinking + split.thinking, split.text)
        return Words(*map(Repeat.drop, self._repeats, words))

    def _take_in(self, frames: bytes) -> None:
        for frame in self.format.split(frames):
            self._take(self.format.decode(frame))

    def _take(self, event: Json | None) -> None:
        if event is None:  # we no longer know what the client holds
            self._end(Unpausable.API)
        elif reports_an_error(event):
            self._end(None)
        else:
            self._note(event, piece := self.piece_of(event))
            self.finished |= piece.ends
            if not self.final:
                self._add(piece)

    def _end(self, unpausable: Unpausable | None) -> None:
        if not self.final:
            self.final, self.unpausable = True, unpausable

    def _add(self, piece: Piece) -> None:
        if (unpausable := self._unpausable_after(piece)) or piece.ends:
            self._end(unpausable)
        if added := piece.text + piece.thinking:
            self.words = Words(self.words.thinking + piece.thinking, self.words.text + piece.text)
            self.frames += 1
            self._thinking_frames += bool(piece.thinking)
            self._blank_frames = self._blank_frames + 1 if added.isspace() else 0

    def _unpausable_after(self, piece: Piece) -> Unpausable | None:
        if piece.calls_tool:
            return Unpausable.TOOLS
        if piece.thinking and self.words.text.strip():  # a turn has one place for thinking, before its text
            return Unpausable.THINKING
        return Unpausable.CONTEXT if sum(map(len, self.words)) > _MAX_KEPT_CHARS else None
