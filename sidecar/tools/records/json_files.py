"""Records from JSON: an object on each line, an array of objects, or indented objects in a row."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson

from sidecar.tools.records.fields import field_named
from sidecar.tools.records.lines import Line
from sidecar.tools.records.record import Record

_BETWEEN_VALUES = re.compile(r"[\s,]*")


def json_lines(lines: Iterable[Line]) -> Iterator[Record]:
    for line in lines:
        if (text := line.text()).strip():
            yield _record(text, Record({}, line.file, line.number))


def json_document(lines: Sequence[Line]) -> Iterator[Record]:
    """Walks from value to value, so that each record knows its line."""
    text, decoder = "\n".join(line.text() for line in lines), json.JSONDecoder()
    item: int | None = None  # counts only inside an array
    at = counted_to = index = 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and (at := gap.end()) < len(text):
        index, counted_to = index + text.count("\n", counted_to, at), at
        line = lines[index]
        if text[at] == ("[" if item is None else "]"):
            item, at = 0 if item is None else None, at + 1
            continue
        item = None if item is None else item + 1
        try:
            _, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise lines[error.lineno - 1].error(_invalid(error)) from error
        except (RecursionError, ValueError) as error:
            raise line.error("not valid JSON (nested too deeply, or a number too long)") from error
        # Parsed again, as a line would be: the standard library lets NaN and half a surrogate pair pass.
        yield _record(text[at:end], Record({}, line.file, line.number, item))
        at = end
    if item is not None:
        raise lines[-1].error('the array has no closing "]", so the file may be cut short')


def with_known_names(record: Record, fields: Iterable[tuple[str, Any]]) -> Record:
    """The record with these fields as its body, spelled as the commands expect."""
    body: dict[str, Any] = {}
    for name, value in fields:
        if body.setdefault(field := field_named(name), value) is not value and body[field] != value:
            raise record.error(f'"{field}" is given twice, with different values')
    return record._replace(body=body)


def _record(text: str, place: Record) -> Record:
    try:
        body = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise place.error(_invalid(error)) from error
    if not isinstance(body, dict):
        raise place.error("expected a JSON object")
    return with_known_names(place, body.items())


def _invalid(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg}, column {error.colno})"
