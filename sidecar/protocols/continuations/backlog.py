"""Frames that nobody has asked about yet. Most answers are never cut, so theirs are never decoded."""

import zlib

_PACK_BYTES, _MAX_PACKS = 2**15, 16  # decoding them all holds the loop for some 10 ms


class Backlog:
    __slots__ = ("_latest", "_packs")

    def __init__(self) -> None:
        self._packs: list[bytes] = []  # a twentieth of their size
        self._latest = bytearray()

    def add(self, frames: bytes) -> bytes:
        """Returns the oldest frames, once it holds too many."""
        self._latest += frames
        if len(self._latest) <= _PACK_BYTES:
            return b""
        self._packs.append(zlib.compress(self._latest, 1))
        self._latest = bytearray()
        return zlib.decompress(self._packs.pop(0)) if len(self._packs) > _MAX_PACKS else b""

    def oldest(self) -> bytes:
        return (zlib.decompress(self._packs[0]) if self._packs else bytes(self._latest))[:_PACK_BYTES]

    def drain(self) -> bytes:
        frames = b"".join([*map(zlib.decompress, self._packs), self._latest])
        self._packs, self._latest = [], bytearray()
        return frames
