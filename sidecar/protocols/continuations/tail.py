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
# In these APIs a continuation knows a call only by its first event, which may have been skipped.
_ARGUMENTS = re.compile(rb'"(?:input_json_delta|response\.function_call_arguments\.delta)"')
_OPEN, _CLOSE = "<think>", "</think>"  # for a server that leaves thinking in the text


class Part(Enum):
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


class Tail:
    """Of one stream. What goes by unread is lost, but for its opening and the tag that closes `<think>`."""

    def __init__(self, reader: Continuation, *, keeps_all: bool) -> None:
        """`reader` only lends its knowledge of the API. Unless it `keeps_all`, it wants few frames."""
        self.wants_frames = True  # else `add` is not to be called
        self.part: Part | None = None  # until the first words
        self.since_frames = 0  # came before that part; or fewer did, if it began in frames that were lost
        self.thought = False  # at any time
        self.decoded_frames = 0
        self._reader, self._keeps_all = reader, keeps_all
        self._frames = self._read_frames = 0
        self._unread: deque[bytes] = deque(maxlen=_KEPT_BLOCKS)
        self._skim_at_frames: float = _OPENING_FRAMES
        self._words = ""
        self._tag_may_close = True  # even if none opened, since a template can write the opening one

    def add(self, frames: bytes, total_frames: int) -> None:
        """The total is the meter's, with these."""
        self._frames = total_frames
        self._unread.append(frames)
        if total_frames >= self._skim_at_frames:
            self._skim()
        if len(frames) > _LARGE_BYTES:
            self._bound_memory()

    def catch_up(self, sample: bytes, total_frames: int) -> None:
        """Decodes all that it has kept, and keeps all from now on. Takes the meter's sample and total."""
        if not self.wants_frames:
            self.skip_ahead(sample, total_frames)
        self.wants_frames = self._keeps_all = True
        self._read(self._take_unread())

    def skip_ahead(self, sample: bytes, total_frames: int) -> None:
        """As `catch_up`, but decodes only the last frames, so it is blind to a loop."""
        if self.wants_frames:
            self._skim()
        if (count := total_frames - self._read_frames) > 0:
            self._unread.clear()
            self._frames, self._words = total_frames, self._words if count <= _LAST_FRAMES else ""
            self._read(_events(sample)[-min(count, _LAST_FRAMES) :])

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
                self._read(self._take_unread())
        is_settled = self.part and not (self.thought and self._tag_may_close)
        self._skim_at_frames = math.inf if is_settled else self._frames + _KEPT_BLOCKS // 2
        self.wants_frames = self._keeps_all or not is_settled

    def _bound_memory(self) -> None:
        if sum(map(len, self._unread)) > _MAX_BYTES:
            self._skim()
            latest = b"".join(self._unread)[-_MAX_BYTES // 2 :]
            self._unread, self._words = deque([latest], _KEPT_BLOCKS), ""

    def _take_unread(self) -> list[bytes]:
        if len(self._unread) == _KEPT_BLOCKS:
            self._words = ""  # they may not join up
        lines = _events(b"".join(self._unread))
        self._unread.clear()
        return lines

    def _read(self, lines: list[bytes], later_frames: int = 0) -> None:
        decode, piece_of = self._reader.format.decode, self._reader.piece_of
        for frames_before, line in enumerate(lines, max(self._frames - later_frames - len(lines), 0)):
            if _ARGUMENTS.search(line):
                self._take(Piece(calls_tool=True), frames_before)
            elif event := decode(line):
                self._take(piece_of(event), frames_before)
        self.decoded_frames += len(lines)
        self._read_frames = self._frames - later_frames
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


def _events(frames: bytes) -> list[bytes]:
    return [line for line in frames.splitlines(keepends=True) if _BRACE in line]
