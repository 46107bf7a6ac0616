"""A run, and the files that keep it. Neither file holds a prompt, an answer or a key."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson
from pydantic import TypeAdapter, ValidationError

from policies.simulation.report import Row, size
from sidecar.errors import BadInput
from sidecar.text import printable

_FORMAT = "headway-bench"
_VERSION = 1


@dataclass(frozen=True, slots=True)
class Run:
    url: str
    models: list[str]
    workload: str  # its fingerprint
    rows: list[Row]


def save_runs(path: Path, runs: Sequence[Run]) -> None:
    _write(path, orjson.dumps({"format": _FORMAT, "version": _VERSION, "runs": list(runs)}))


def load_runs(path: Path) -> list[Run]:
    """Raises `BadInput`."""
    try:
        saved = orjson.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise _bad_file(path, error.strerror or str(error)) from error
    except ValueError:
        saved = None
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise _bad_file(path, "not a file that --save wrote (a file of requests goes after --workload)")
    if saved.get("version") != _VERSION:
        raise _bad_file(
            path, f"format version {saved.get('version')}, but this Headway reads version {_VERSION}"
        )
    try:
        runs = TypeAdapter(list[Run]).validate_python(saved.get("runs"))
    except ValidationError as error:
        fault = error.errors()[0]
        raise _bad_file(path, f"{'.'.join(map(str, ('runs', *fault['loc'])))}: {fault['msg']}") from error
    if not runs:
        raise _bad_file(path, "it holds no runs")
    return runs


def export_rows(path: Path, runs: Sequence[Run]) -> None:
    """A CSV line for each request of each run. Its size is the first run's verdict."""
    size_of = {row.request: size(row) for row in runs[0].rows}
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["run", "size", *(field.name for field in dataclasses.fields(Row))])
    for number, run in enumerate(runs, start=1):
        writer.writerows([number, size_of.get(row.request), *dataclasses.astuple(row)] for row in run.rows)
    _write(path, text.getvalue().encode())


def _write(path: Path, content: bytes) -> None:
    """A failure leaves the old file as it was."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(content)
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.part")
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _bad_file(path, error.strerror or str(error)) from error


def _bad_file(path: Path, cause: str) -> BadInput:
    return BadInput(printable(f"{path}: {cause}"))
