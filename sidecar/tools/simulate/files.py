"""Reads a workload file, and tells from its content what kind it is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum

from policies.job import ServiceClass
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.records import Line, Record, name_of, read_lines, records_in
from sidecar.tools.records.fields import AZURE_TRACE, MOONCAKE_TRACE, OUR_TRACE, PROMPT_FIELDS
from sidecar.tools.records.json_files import json_lines


class Kind(StrEnum):
    REQUESTS = "requests"
    TRACE = "a trace"
    LOG = "a log"


def read_file(path: str) -> tuple[Kind, list[Record]]:
    """Of a log, only the lines that record a request. Raises `BadInput`."""
    lines = list(read_lines(path))
    try:
        records = list(records_in(lines))
    except BadInput:  # a log shares stderr with whatever else wrote there, and may end in mid-line
        if not (records := list(_logged_among(lines))):
            raise
    if is_log := any(map(_is_logged, records)):
        records = [record for record in records if record.body.get("message") == "request"]
    if not records:
        raise BadInput(f"{printable(name_of(path))} holds no requests")
    return Kind.LOG if is_log else Kind.TRACE if _is_traced(records[0]) else Kind.REQUESTS, records


def trace_fields(record: Record) -> tuple[str, str, str]:
    """The names of arrival, prompt tokens and output tokens that the record has most of."""
    return max((OUR_TRACE, AZURE_TRACE, MOONCAKE_TRACE), key=lambda names: len(record.body.keys() & names))


def has_prompt(record: Record) -> bool:
    return not record.body.keys().isdisjoint({*PROMPT_FIELDS, "input"})


def tokens_in(record: Record, field: str) -> int:
    return round(record.tokens(field))


def time_in(record: Record, field: str) -> float:
    """Seconds since 1970."""
    try:
        moment = datetime.fromisoformat(record.body[field])
    except (KeyError, TypeError, ValueError):
        raise record.wrong(field, "an ISO 8601 date and time, such as 2024-01-31 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def class_in(record: Record) -> ServiceClass:
    try:
        return ServiceClass(record.label("class").lower() or ServiceClass.STANDARD)
    except ValueError:
        raise record.wrong("class", f"one of {', '.join(ServiceClass)}") from None


def _is_traced(record: Record) -> bool:
    """Without a prompt, part of a trace's fields will do, so that the error names the missing one."""
    given = len(record.body.keys() & trace_fields(record))
    return given >= (3 if has_prompt(record) else 2)


def _is_logged(record: Record) -> bool:
    return "level" in record.body and "message" in record.body


def _logged_among(lines: Sequence[Line]) -> Iterator[Record]:
    for line in lines:
        with suppress(BadInput):
            yield from filter(_is_logged, json_lines([line]))
