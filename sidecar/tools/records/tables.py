"""Records from CSV with commas, semicolons or tabs, under a header that may follow a title."""

import csv
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from sidecar.tools.records import fields
from sidecar.tools.records.lines import Line
from sidecar.tools.records.numbers import decimal_marks, readings
from sidecar.tools.records.record import Record

_DELIMITERS = ",;\t"
_LONGEST_CELL_CHARS = 2**31 - 1  # the module's own limit is less than a long prompt
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|$)')
_CODE_FENCE = ["```"]  # closes a table that was copied from a chat
_TOTALS = ("total", "totals", "grand total", "sum")
_SPLIT_NUMBER = "write numbers without commas, and put quotes around text that holds the separator"


class _Row(NamedTuple):
    line: Line
    cells: list[str]


@dataclass(frozen=True, slots=True)
class _Header:
    index: int  # among the lines
    delimiter: str
    names: list[str]  # "" for a column without one


def table(lines: Sequence[Line]) -> Iterator[Record]:
    """Reads the whole table first, since a later row may show what an earlier one's 1.200 means."""
    csv.field_size_limit(_LONGEST_CELL_CHARS)
    header = _find_header(lines)
    _check_header(header, lines)
    rows = [row for row in _rows(lines[header.index + 1 :], header.delimiter) if _is_data(row, header)]
    _check_alignment(rows, header)
    marks = decimal_marks(
        cell for row in rows for name, cell in _filled(row, header) if name in fields.NUMBERS
    )
    for row in rows:
        try:
            body = {name: _value(name, cell, marks, header.delimiter) for name, cell in _filled(row, header)}
        except ValueError as error:
            raise row.line.error(str(error)) from error
        yield Record(body, row.line.file, row.line.number)


def _find_header(lines: Sequence[Line]) -> _Header:
    for index, line in enumerate(lines):
        if _JSON_START.match(line.text()):
            raise lines[0].error("not valid JSON; remove the text above the JSON")
        headers = [_Header(index, each, _names(_cells(line, each))) for each in _DELIMITERS]
        best = max(headers, key=lambda each: (len(fields.KNOWN.intersection(each.names)), len(each.names)))
        if _is_header(best.names):
            return best
    raise lines[0].error(
        'expected a JSON object, an array of them, or a header with "prompt" or with "arrival_s", '
        '"input_tokens" and "output_tokens", separated by commas, semicolons or tabs'
    )


def _cells(line: Line, delimiter: str) -> list[str]:
    return next(csv.reader([line.text()], delimiter=delimiter, skipinitialspace=True))


def _names(cells: Sequence[str]) -> list[str]:
    return [fields.field_named(fields.snake_case(cell) or cell.strip()) for cell in cells]


def _is_header(names: Sequence[str]) -> bool:
    return not fields.PROMPT_FIELDS.isdisjoint(names) or len(fields.TRACE_FIELDS.intersection(names)) > 1


def _check_header(header: _Header, lines: Sequence[Line]) -> None:
    for name in header.names:
        if name in fields.KNOWN and header.names.count(name) > 1:
            raise lines[header.index].error(f'two columns are headed "{name}"')
    if header.index:  # a sort that took the header along leaves rows where a title would be
        above = lines[header.index - 1]
        cells = dict(zip(header.names, _cells(above, header.delimiter), strict=False))
        counts = fields.COUNTS.intersection(header.names)
        if counts and all(readings(cells.get(name, "")) for name in counts):
            raise above.error("this looks like data, but the header is below it; move the header to the top")


def _rows(lines: Sequence[Line], delimiter: str) -> Iterator[_Row]:
    texts = (line.text() + "\n" for line in lines)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 0  # a quoted cell may span lines
    try:
        for cells in reader:
            yield _Row(lines[start], cells)
            start = reader.line_num
    except csv.Error as error:
        raise lines[start].error(f"not valid CSV ({error}); check the quotes") from error


def _is_data(row: _Row, header: _Header) -> bool:
    """Not an empty row, nor the header again, as where files were joined."""
    if not any(map(str.strip, row.cells)) or row.cells == _CODE_FENCE:
        return False
    if not any(map(str.isdigit, row.cells)):
        names = _names([cell[:64] for cell in row.cells])
        if _is_header(names) and len(fields.KNOWN.intersection(names)) > 1:
            if names != header.names:
                raise row.line.error("a second header, with other columns; keep one table in each file")
            return False
    for name, cell in _filled(row, header):
        if name in ("prompt", "run") and cell.lower() in _TOTALS:
            raise row.line.error(f"this looks like a row of totals, not a {name}; remove it")
    return True


def _check_alignment(rows: Sequence[_Row], header: _Header) -> None:
    """A separator inside a cell, as in 1,200, moves the cells after it under the wrong names."""
    width = max(place for place, name in enumerate(header.names, start=1) if name)
    is_ragged = any(len(row.cells) != len(header.names) for row in rows)
    for row in rows:
        if any(map(str.strip, row.cells[width:])):
            raise row.line.error(f"{len(row.cells)} cells, but the header names {width}; {_SPLIT_NUMBER}")
        # Where rows may leave cells out, their number proves nothing.
        if is_ragged and header.delimiter == ",":
            for name, cell in _filled(row, header):
                if name not in fields.NUMBERS and cell.isdigit():
                    raise row.line.error(
                        f'{cell} under "{name}" may belong to the column before it; '
                        f"give every row {len(header.names)} cells, and write numbers without commas"
                    )


def _filled(row: _Row, header: _Header) -> Iterator[tuple[str, str]]:
    """An empty cell is a field that is not given."""
    return (
        (name, cell) for name, cell in zip(header.names, row.cells, strict=False) if name and cell.strip()
    )


def _value(name: str, cell: str, marks: set[str], delimiter: str) -> Any:
    """What JSON would hold in this field. Raises `ValueError`."""
    if name in fields.PROSE:
        return cell
    cell = cell.strip()
    if name in fields.LABELS:
        return cell
    if name in fields.NUMBERS:
        return _number(name, cell, marks, delimiter)
    try:
        return orjson.loads(cell.lower() if cell in ("TRUE", "FALSE", "True", "False") else cell)
    except orjson.JSONDecodeError as error:
        if name in fields.STRUCTURES:
            raise ValueError(f'"{name}" must hold JSON, not {reprlib.repr(cell)}') from error
        return cell


def _number(name: str, cell: str, marks: set[str], delimiter: str) -> float | str:
    """Other text is passed on, for the command that needs the field to refuse."""
    if not (found := readings(cell)):
        return cell
    is_count, values = name in fields.COUNTS, set(found.values())
    if len(values) > 1:
        if not marks and delimiter == "," and not (is_count and "." in cell):
            marks = {"."}  # where commas part the cells, points are the custom
        chosen = {found[mark] for mark in marks}
        if len(chosen) != 1 or (is_count and min(chosen) % 1):
            raise ValueError(
                f'"{name}" is {cell}, which could mean {min(values):g} or {max(values):g}; '
                "write numbers without thousands separators, or with other than three decimals"
            )
        values = chosen
    (value,) = values
    return int(value) if is_count and not value % 1 else value
