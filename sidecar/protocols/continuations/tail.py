"""Where an answer has got to, by its latest frames. They are decoded only when somebody asks."""

from collections import deque
from enum import Enum, auto

from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.loops import KEPT_CHARS, ends_in_a_loop

_KEPT_BYTES = 2**15  # some 130 frames; it holds up to twice this
_OPEN, _CLOSE = "<think>", "</think>"  # for a server that leaves thinking in the text


class Part(Enum):
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


class Tail:
    """Of one stream. What goes by unread is lost, except for its opening and the end of tagged thinking."""

    __slots__ = (
        "_frames",
        "_reader",
        "_tag_may_close",
        "_unread",
        "_words",
        "part",
        "since_frames",
        "thought",
    )

    def __init__(self, reader: Continuation) -> None:
        """`reader` only lends its knowledge of the API, and is left as it is."""
        self.part: Part | None = None  # until the first words
        self.since_frames = 0  # came before that part; or fewer did, if it began in frames that were lost
        self.thought = False  # at any time
        self._reader, self._frames = reader, 0
        self._unread = bytearray()
        self._words = ""
        self._tag_may_close = True  # even if none opened, since a template can write the opening one

    def add(self, frames: bytes, total_frames: int) -> None:
        """The total is the meter's, with these."""
        self._frames = total_frames
        self._unread += frames
        if len(self._unread) > 2 * _KEPT_BYTES:
            self._skim()
            if len(self._unread) > _KEPT_BYTES:
                del self._unread[:-_KEPT_BYTES]
                self._words = ""

    def catch_up(self) -> int:
        """Brings the public fields up to date. Returns the number of frames that this took."""
        return self._read(only_opening=False)

    @property
    def is_looping(self) -> bool:
        return ends_in_a_loop(self._words)

    def has_thought(self) -> bool:
        """`thought`, brought up to date at the least cost."""
        if not self.thought and (b"think" in self._unread or b"reasoning" in self._unread):
            self._skim()
        return self.thought

    def _skim(self) -> None:
        if self.part is None:
            self._read(only_opening=True)
        unread = self._unread
        # A tag is one token or, with "think" for the second, three.
        if self._tag_may_close and (b"/think" in unread or (self.thought and b'"think"' in unread)):
            self.catch_up()

    def _read(self, *, only_opening: bool) -> int:
        lines = deque(line for line in bytes(self._unread).splitlines(keepends=True) if b"{" in line)
        count, decode, piece_of = len(lines), self._reader.format.decode, self._reader._piece
        while lines and not (only_opening and self.part):
            frames_before = max(self._frames - len(lines), 0)
            if event := decode(lines.popleft()):
                self._take(piece_of(event), frames_before)
        self._unread, self._words = bytearray().join(lines), self._words[-KEPT_CHARS:]
        return count - len(lines)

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
