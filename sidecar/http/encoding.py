"""Decompresses a request body, never past a limit, or a response as it goes by."""

import zlib
from collections.abc import Callable, Iterator

import zstandard

_ZLIB_ANY_HEADER = 32 + zlib.MAX_WBITS
_ZLIB_CODINGS = (b"gzip", b"x-gzip", b"deflate")
_STEP_BYTES = 2**20
_STEP_PACKED_BYTES = 2**10  # few enough that they cannot unpack to very much


def decompress(body: bytes, content_encoding: bytes, max_bytes: int) -> bytes:
    """Over `max_bytes` if the body expands that far. Empty if the coding is unknown or data damaged."""
    coding = content_encoding.strip().lower()
    try:
        if coding in _ZLIB_CODINGS:
            return zlib.decompressobj(_ZLIB_ANY_HEADER).decompress(body, max_bytes + 1)
        if coding == b"zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
            plain = bytearray()
            while len(plain) <= max_bytes and (piece := reader.read(_STEP_BYTES)):
                plain += piece
            return bytes(plain)
    except (zlib.error, zstandard.ZstdError):
        return b""
    return body if coding == b"identity" else b""


class Decoder:
    """Gives nothing if the coding is unknown, and no more once the data is damaged."""

    def __init__(self, content_encoding: bytes) -> None:
        coding = content_encoding.strip().lower()
        self._unpack: Callable[[bytes], bytes] | None = bytes if coding in (b"", b"identity") else None
        if coding in _ZLIB_CODINGS:
            self._unpack = zlib.decompressobj(_ZLIB_ANY_HEADER).decompress
        elif coding == b"zstd":
            self._unpack = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress

    def __call__(self, data: bytes) -> Iterator[bytes]:
        try:
            for start in range(0, len(data), _STEP_PACKED_BYTES):
                if self._unpack:
                    yield self._unpack(data[start : start + _STEP_PACKED_BYTES])
        except (zlib.error, zstandard.ZstdError):
            self._unpack = None
