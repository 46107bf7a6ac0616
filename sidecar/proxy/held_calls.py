"""Keeps an answer's tool calls from the client until it ends, so that it can be cut inside one."""

from policies.job import Progress
from sidecar.protocols import Codec, Ending
from sidecar.protocols.continuations.base import Continuation

# By then a cut would lose too much work, and some clients give up on a stream that has no events.
MAX_HELD_S = 60.0
_MAX_HELD_BYTES = 2**23


class HeldCalls:
    """For one attempt. What it holds when the attempt is cut, or breaks, is never sent."""

    def __init__(self, codec: Codec, continuation: Continuation, progress: Progress) -> None:
        self.marker = continuation.call_marker
        self.count = 0  # of the frames held
        self._codec, self._continuation, self._progress = codec, continuation, progress
        self._held = bytearray()
        self._is_released = False

    def passed(self, now_s: float) -> None:
        """The client has been given all so far."""
        self._progress.unkept_since_s = now_s

    def filter(self, frames: bytes, now_s: float) -> bytes:
        """The frames that the client may have now."""
        if self._is_released:
            return frames
        before, in_call = (b"", frames) if self.count else self._continuation.split_at_call(frames)
        if not self.count:
            self.passed(now_s if before else min(now_s, self._progress.unkept_since_s))
        if not in_call:
            return before
        self._held += in_call
        self.count += len(self._continuation.format.split(in_call))
        is_too_long = now_s - self._progress.unkept_since_s > MAX_HELD_S or len(self._held) > _MAX_HELD_BYTES
        return (
            before + self.release()
            if is_too_long or self._codec.ending(in_call) is Ending.COMPLETE
            else before
        )

    def release(self) -> bytes:
        held, self._held, self.count, self._is_released = bytes(self._held), bytearray(), 0, True
        return held
