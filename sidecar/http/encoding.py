"""Decompresses a request body, never past a limit."""

import zlib

import zstandard

_ZLIB_ANY_HEADER = 32 + zlib.MAX_WBITS
_STEP_BYTES = 2**20


def decompress(body: bytes, content_encoding: bytes, max_bytes: int) -> bytes:
    """Over `max_bytes` if the body expands that far. Empty if the coding is unknown or data damaged."""
    coding = content_encoding.strip().lower()
    try:
        if coding in (b"gzip", b"x-gzip", b"deflate"):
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
