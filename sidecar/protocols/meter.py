"""Watches a reply go by: cuts a stream into whole frames, counts them, and keeps just enough to read usage.

Nothing is decoded on the way. Memory is bounded, and so is the work for each byte.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum

import orjson

from sidecar.protocols.base import Codec, Ending, Usage, cached_tokens, calls_a_tool
from sidecar.protocols.reading import BYTES_PER_TOKEN

MAX_FRAME_BYTES = 16 * 2**20
_KEPT_BLOCKS = 4  # finish reason, usage and the end marker may each come alone
_SAMPLE_BYTES = 2**16
_ENVELOPE_BYTES = 250
_MAX_CREDIBLE_TOKENS, _MAX_CREDIBLE_S = 20_000_000, 86_400


class Framing(bytes, Enum):
    """The value is what ends a frame."""

    NONE = b""
    NDJSON = b"\n"
    SSE = b"\n\n"


def framing_of(content_type: bytes) -> Framing:
    if content_type.startswith(b"text/event-stream"):
        return Framing.SSE
    return Framing.NDJSON if content_type.startswith(b"application/x-ndjson") else Framing.NONE


class FrameTooLarge(Exception):
    pass


class Meter:
    __slots__ = (
        "_body",
        "_first",
        "_last",
        "_partial",
        "_size_bytes",
        "codec",
        "frames",
        "framing",
        "streams",
    )

    def __init__(self, codec: Codec, framing: Framing) -> None:
        self.codec = codec
        self.frames = 0
        self.framing = framing
        self.streams = framing is not Framing.NONE
        self._size_bytes = 0
        self._body = self._first = b""
        self._last: deque[bytes] = deque(maxlen=_KEPT_BLOCKS)
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Returns the bytes to pass on: every frame that is now whole, or all of a reply with no frames."""
        if not self.streams:
            if self._size_bytes < _SAMPLE_BYTES:  # llama.cpp puts an embedding's usage first
                self._first = (self._first + data)[:_SAMPLE_BYTES]
            self._size_bytes += len(data)
            self._body = (self._body + data)[-_SAMPLE_BYTES:]
            return data
        return self.count(self.cut(data))

    def passes(self, data: bytes) -> bool:
        """Counts it if it is whole frames with no error, as nearly all are. Not for a stream's first."""
        if self._partial or not data.endswith(self.framing) or data.find(b"error") >= 0:  # `in` is slower
            return False
        self.frames += data.count(self.framing)
        self._last.append(data)
        return True

    def cut(self, data: bytes) -> bytes:
        """Every frame of a stream that is now whole."""
        return self._whole_frames(data) if self._partial or not data.endswith(self.framing) else data

    def count(self, frames: bytes) -> bytes:
        """Notes whole frames as passed on."""
        if frames:
            if not self.frames:
                self._first = frames[:_SAMPLE_BYTES]
            self.frames += frames.count(self.framing) or frames.count(b"\r\n\r\n")
            self._last.append(frames)
        return frames

    def shows_output(self, frames: bytes) -> bool:
        return self.framing is not Framing.SSE or self.codec.shows_output(frames)

    def split_at_error(self, frames: bytes) -> tuple[bytes, bytes]:
        """The frames before the backend's own report of an error, and the rest."""
        if b"error" not in frames or self.codec.ending(frames) is not Ending.ERROR:
            return frames, b""
        position = 0
        for frame in frames.split(self.framing):
            if self.codec.ending(frame) is Ending.ERROR:
                break
            position += len(frame) + len(self.framing)
        return frames[:position], frames[position:]

    def flush(self) -> bytes:
        """The unterminated rest of a stream that ended in good order."""
        rest = bytes(self._partial)
        self._partial.clear()
        return rest

    def error_frame(self, status: int, message: str) -> bytes:
        if self.framing is Framing.NDJSON:
            return orjson.dumps(self.codec.error(status, message)) + self.framing
        return self.codec.error_frame(status, message)

    def ending(self, rest: bytes = b"") -> Ending:
        return self.codec.ending(b"".join([*self._last, rest])) if self.streams else Ending.COMPLETE

    def sample(self) -> bytes:
        """The first and the last bytes."""
        return self._first + (self._body or b"".join(self._last)[-_SAMPLE_BYTES:])

    def usage(self) -> Usage:
        """None of it is believed if any is absurd, which would ruin a tenant's account and our speeds."""
        usage = self.codec.usage(sample := self.sample())
        usage.cached_tokens, usage.called_tool = cached_tokens(sample), calls_a_tool(sample)
        tokens = (usage.prompt_tokens or 0) + (usage.output_tokens or 0)
        took_s = (usage.prefill_s or 0.0) + (usage.decode_s or 0.0) + (usage.load_s or 0.0)
        is_credible = tokens <= _MAX_CREDIBLE_TOKENS and took_s <= _MAX_CREDIBLE_S
        return usage if is_credible else Usage(capped=usage.capped)

    def estimated_tokens(self, *, complete: bool) -> int | None:
        """For a reply that states no usage: a token a frame, or for four bytes. None unless it is text."""
        if not self.codec.answers_in_text:
            return None
        if not self.streams:
            is_json = self._first.lstrip()[:1] in (b"{", b"[")
            return (
                max(self._size_bytes - _ENVELOPE_BYTES, 0) // BYTES_PER_TOKEN
                if complete and is_json
                else None
            )
        return max(self.frames - self.codec.envelope_frames, 0) if complete else self.frames

    def _whole_frames(self, data: bytes) -> bytes:
        partial = self._partial
        scanned = max(len(partial) - 2, 0)
        partial += data
        cut = 0
        for end in (self.framing, b"\n\r\n") if self.framing is Framing.SSE else (self.framing,):
            if (position := partial.rfind(end, scanned)) >= 0:
                cut = max(cut, position + len(end))
        whole = bytes(partial[:cut])
        del partial[:cut]
        if len(partial) > MAX_FRAME_BYTES:
            partial.clear()
            raise FrameTooLarge
        return whole


class SideMeter(Meter):
    """For a reply that cannot be passed on frame by frame, being compressed or sized. It meters a copy."""

    __slots__ = ("_copy", "_decode")

    def __init__(self, codec: Codec, framing: Framing, decode: Callable[[bytes], Iterable[bytes]]) -> None:
        super().__init__(codec, Framing.NONE)
        self._copy, self._decode = Meter(codec, framing), decode

    def feed(self, data: bytes) -> bytes:
        with contextlib.suppress(FrameTooLarge):
            for plain in self._decode(data):
                self._copy.feed(plain)
        return data

    def sample(self) -> bytes:
        return self._copy.sample()

    def estimated_tokens(self, *, complete: bool) -> int | None:
        return self._copy.estimated_tokens(complete=complete) or None
