"""Tells JSON from a table by a file's first line."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sidecar.tools.records.batches import unwrapped
from sidecar.tools.records.json_files import json_document, json_lines
from sidecar.tools.records.lines import Line, read_lines
from sidecar.tools.records.record import Record
from sidecar.tools.records.tables import table

_DOCUMENT_START = re.compile(r'\{$|\[\s*($|[]["{])')  # but not a title such as "[draft] March"


def read_records(paths: Iterable[str | Path]) -> Iterator[Record]:
    """Each record of each file, in order. Raises `BadInput`."""
    for path in paths:
        yield from records_in(read_lines(str(path)))


def records_in(lines: Iterable[Line]) -> Iterator[Record]:
    """One file's records. Only JSON Lines are given before the file has ended. Raises `BadInput`."""
    rest = itertools.dropwhile(lambda line: not line.text().strip(), lines)
    if (first := next(rest, None)) is None:
        return
    start, lines = first.text().strip(), itertools.chain([first], rest)
    if _DOCUMENT_START.match(start):
        records = json_document(list(lines))
    elif start.startswith("{"):
        records = json_lines(lines)
    else:
        records = table(list(lines))
    yield from map(unwrapped, records)
