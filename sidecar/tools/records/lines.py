"""A file's lines, plain or gzipped, with any system's line ends. `-` is stdin."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from sidecar.errors import BadInput
from sidecar.text import printable

_GZIP_FIRST_BYTE = b"\x1f"  # no text starts with it, and a pipe may offer only one byte to peek at


class Line(NamedTuple):
    file: str
    number: int
    content: bytes  # without its ending

    def text(self) -> str:
        try:
            return self.content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.error('not UTF-8 text; save the file as UTF-8 ("CSV UTF-8" in Excel)') from error

    def error(self, cause: str) -> BadInput:
        return BadInput(printable(f"{self.file}, line {self.number}: {cause}"))


def read_lines(path: str) -> Iterator[Line]:
    """Each line as soon as it arrives. Raises `BadInput`."""
    file = name_of(path)
    try:
        for number, content in enumerate(_contents(path), start=1):
            yield Line(file, number, content)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{printable(file)}: damaged gzip data ({error})") from error
    except OSError as error:
        raise BadInput(f"{printable(file)}: {error.strerror or error}") from error


def name_of(path: str) -> str:
    return "stdin" if path == "-" else path


def _contents(path: str) -> Iterator[bytes]:
    with ExitStack() as opened:
        source: Any = sys.stdin.buffer if path == "-" else opened.enter_context(Path(path).open("rb"))
        stream = source if hasattr(source, "peek") else io.BufferedReader(source)
        if stream.peek(1).startswith(_GZIP_FIRST_BYTE):
            stream = opened.enter_context(gzip.GzipFile(fileobj=stream))
        for chunk in iter(stream.readline, b""):
            yield from chunk.splitlines()  # a lone CR ends a line too
