"""A run, and the files that keep it. Neither file holds a prompt, an answer or a key."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import orjson
from pydantic import TypeAdapter, ValidationError

from policies.simulation.report import Row, size
from sidecar.errors import BadInput
from sidecar.text import printable

_FORMAT = "headway-bench"
_VERSION = 2
_READABLE_VERSIONS = (1, _VERSION)  # the first had no `agent_runs`


@dataclass(frozen=True, slots=True)
class Run:
    url: str
    models: list[str]
    workload: str  # its fingerprint
    rows: list[Row]
    agent_runs: list[list[int]] = field(default_factory=list)  # each one's steps, as places in `rows`

    def __post_init__(self) -> None:
        if not all(run and 0 <= min(run) <= max(run) < len(self.rows) for run in self.agent_runs):
            raise ValueError("agent_runs must list places in rows")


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
    if saved.get("version") not in _READABLE_VERSIONS:
        raise _bad_file(
            path, f"format version {saved.get('version')}, but this Headway reads up to {_VERSION}"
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
    run_of = {place: number for number, places in enumerate(runs[0].agent_runs) for place in places}
    names = (each.name for each in dataclasses.fields(Row))
    writer.writerow(["run", "size", *names, *["agent_run"] * bool(run_of)])
    for number, run in enumerate(runs, start=1):
        for row in run.rows:
            agent_run = [run_of.get(row.request)] * bool(run_of)
            writer.writerow([number, size_of.get(row.request), *dataclasses.astuple(row), *agent_run])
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
