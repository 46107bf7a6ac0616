"""Where an answer has got to, by its latest frames. They are decoded only when somebody asks."""

import math
import re
from collections import deque
from enum import Enum, auto

from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.continuations.words import overlap
from sidecar.protocols.loops import KEPT_CHARS, ends_in_a_loop

_KEPT_BLOCKS, _LARGE_BYTES = 256, 2**12  # a block is a chunk's frames, and nearly always one frame
_MAX_BYTES = 2**17  # which only a large block is checked against
_OPENING_FRAMES, _LAST_FRAMES = 16, 2
_BRACE = ord("{")
_MENTIONS_THINKING = re.compile(b"think|reasoning")
_OPEN, _CLOSE = "<think>", "</think>"  # for a server that leaves thinking in the text


class Part(Enum):
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


class Tail:
    """Of one stream. What goes by unread is lost, but for its opening and the tag that closes `<think>`."""

    def __init__(self, reader: Continuation) -> None:
        """`reader` only lends its knowledge of the API, and is left as it is."""
        self.part: Part | None = None  # until the first words
        self.since_frames = 0  # came before that part; or fewer did, if it began in frames that were lost
        self.thought = False  # at any time
        self.decoded_frames = 0
        self._reader, self._frames = reader, 0
        self._unread: deque[bytes] = deque(maxlen=_KEPT_BLOCKS)
        self._skim_at_frames: float = _OPENING_FRAMES
        self._words = ""
        self._tag_may_close = True  # even if none opened, since a template can write the opening one

    def add(self, frames: bytes, total_frames: int) -> None:
        """Runs for every chunk. The total is the meter's, with these."""
        self._frames = total_frames
        self._unread.append(frames)
        if total_frames >= self._skim_at_frames:
            self._skim()
        if len(frames) > _LARGE_BYTES:
            self._bound_memory()

    def catch_up(self) -> None:
        """Brings all up to date."""
        self._read(self._take_unread())

    def skip_ahead(self) -> None:
        """As `catch_up`, but decodes only the last frames, so it is blind to a loop."""
        self._skim()
        if lines := self._take_unread():
            self._words = self._words if len(lines) <= _LAST_FRAMES else ""
            self._read(lines[-_LAST_FRAMES:])

    @property
    def is_looping(self) -> bool:
        return ends_in_a_loop(self._words)

    def has_thought(self) -> bool:
        """`thought`, brought up to date at the least cost."""
        if not self.thought and (self.part or _MENTIONS_THINKING.search(b"".join(self._unread))):
            self._skim()
        return self.thought

    def _skim(self) -> None:
        """Reads what must not be lost."""
        if self.part is None:
            lines = deque(self._take_unread())
            while lines and self.part is None:
                self._read([lines.popleft()], later_frames=len(lines))
            self._unread.append(b"".join(lines))
        if self._tag_may_close:
            unread = b"".join(self._unread)  # a tag is one token or, with "think" for the second, three
            if b"/think" in unread or (
                self.thought and (b'"think"' in unread or overlap(self._words, _CLOSE))
            ):
                self.catch_up()
        is_settled = self.part and not (self.thought and self._tag_may_close)
        self._skim_at_frames = math.inf if is_settled else self._frames + _KEPT_BLOCKS // 2

    def _bound_memory(self) -> None:
        if sum(map(len, self._unread)) > _MAX_BYTES:
            self._skim()
            latest = b"".join(self._unread)[-_MAX_BYTES // 2 :]
            self._unread, self._words = deque([latest], _KEPT_BLOCKS), ""

    def _take_unread(self) -> list[bytes]:
        """A line for each event."""
        if len(self._unread) == _KEPT_BLOCKS:
            self._words = ""  # they may not join up
        lines = [line for line in b"".join(self._unread).splitlines(keepends=True) if _BRACE in line]
        self._unread.clear()
        return lines

    def _read(self, lines: list[bytes], later_frames: int = 0) -> None:
        decode, piece_of = self._reader.format.decode, self._reader._piece
        for frames_before, line in enumerate(lines, max(self._frames - later_frames - len(lines), 0)):
            if event := decode(line):
                self._take(piece_of(event), frames_before)
        self.decoded_frames += len(lines)
        self._words = self._words[-KEPT_CHARS:]

    def _take(self, piece: Piece, frames_before: int) -> None:
        self._words += piece.thinking + piece.text
        if piece.thinking.strip():
            self.thought, self._tag_may_close = True, False
            self._enter(Part.THINKING, frames_before)
        if piece.text.strip():
            if self._tag_may_close:
                self._follow_tags(piece.text, frames_before)
            elif self.part is Part.THINKING:
                self._enter(Part.TEXT, frames_before)
        if piece.calls_tool:
            self._words, self._tag_may_close = "", False
            self._enter(Part.CALL, frames_before)

    def _follow_tags(self, text: str, frames_before: int) -> None:
        if self.part is None:
            opening = self._words.lstrip()
            inside = opening.removeprefix(_OPEN).lstrip()
            if _OPEN.startswith(opening) or _CLOSE.startswith(inside[: len(_CLOSE)]):
                if inside.startswith(_CLOSE):  # a model that is told not to think writes an empty block
                    self.part, self._tag_may_close = Part.TEXT, False
                return
            self.thought = opening.startswith(_OPEN)
            self.part = Part.THINKING if self.thought else Part.TEXT
        if _CLOSE in self._words[-len(text) - len(_CLOSE) :]:
            self.part, self.since_frames = Part.TEXT, frames_before + 1
            self.thought, self._tag_may_close = True, False

    def _enter(self, part: Part, frames_before: int) -> None:
        if part is not self.part:
            self.part, self.since_frames = part, frames_before
