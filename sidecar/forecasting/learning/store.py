"""The state directory. Every call blocks, so none is made on the event loop.

    learning.sqlite3    for each prior: its generations, their calibration, the counts; observations if asked
    models/NAME/        a learned bundle, whole on disk before any row names it
    capacity.json       not written here: see sidecar/fleet/capacity_store.py
    lock                held by the one process that may write
    in-use              empty; there from the lock's taking to its release, so a crash leaves it behind

A save is one transaction, so a crash or a full disk leaves the save before it.
"""

import contextlib
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from predictor import BundleError
from predictor.bundle import Bundle
from predictor.features import Features
from predictor.learning.calibration import Calibration
from predictor.learning.kinds import Kind
from predictor.learning.migration import EARLIER_BUNDLED_MODELS, upgrade_counts, upgrade_row
from predictor.learning.observations import Ending, Observation
from predictor.manifest import FORMAT_VERSION as FEATURES_VERSION
from predictor.manifest import read_files
from sidecar.forecasting.lineage import Counts, Generation, fingerprint

FORMAT_VERSION = 2
DATABASE = "learning.sqlite3"

_KEPT_PRIORS = 3  # so that trying another --model loses nothing
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS lineages (prior TEXT PRIMARY KEY, saved_at_s REAL, models BLOB, state BLOB)",
    "CREATE TABLE IF NOT EXISTS observations"
    " (at_ns INTEGER PRIMARY KEY, features_version INTEGER, ngrams BLOB, counts BLOB, details BLOB)",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class StoreError(Exception):
    """The message is one line."""


class NotOurs(StoreError):
    """What is there belongs to another process or release, or is unread: it must not be written over."""


class Damaged(StoreError):
    pass


@dataclass(slots=True)
class Stored:
    generations: list[Generation]
    counts: Counts = field(default_factory=Counts)
    observations: list[Observation] = field(default_factory=list)
    lost_models: list[str] = field(default_factory=list)  # why each could not be loaded


class Snapshot(NamedTuple):
    """Shares nothing that the event loop goes on changing."""

    models: Mapping[int, Bundle]  # by generation
    calibrations: Mapping[int, list[Any]]
    counts: Counts
    observations: Sequence[Observation]


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self._database = self.directory / DATABASE
        self._models = self.directory / "models"
        self._in_use = self.directory / "in-use"
        self._lock: sqlite3.Connection | None = None
        self.last_writer_crashed = False  # known once it is claimed
        self._inherited_from: str | None = None
        self._whole_models: set[str] = set()

    def check(self, *, for_writing: bool) -> None:
        """Raises the StoreError that using the directory would, and leaves nothing behind."""
        with self._reading(), self._writing():
            if for_writing:
                nearest = next(path for path in (self.directory, *self.directory.parents) if path.exists())
                with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
                    probe.write(b"\0")

    def load(self, prior: Generation, *, is_bundled: bool, with_observations: bool) -> Stored:
        """What was learned from this prior, or from the bundled model that it replaces. Raises StoreError."""
        with self._reading() as database:
            if database is None:
                return Stored([prior])
            own, stored = fingerprint(prior.predictor), Stored([prior])
            for key in (own, *(EARLIER_BUNDLED_MODELS if is_bundled else ())):
                query = "SELECT models, state FROM lineages WHERE prior = ?"
                if row := database.execute(query, [key]).fetchone():
                    stored = self._read_lineage(prior, *map(orjson.loads, row))
                    if key != own:
                        self._inherited_from = key
                        stored.generations[0].calibration.expect_a_change()
                    break
            if with_observations:
                query = "SELECT * FROM observations WHERE features_version <= ? ORDER BY at_ns"
                stored.observations = [
                    _observation(*row) for row in database.execute(query, [FEATURES_VERSION])
                ]
            return stored

    def claim(self) -> None:
        """Makes the directory and takes its lock, which the system frees however this process ends."""
        if self._lock:
            return
        with self._writing():
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = sqlite3.connect(self.directory / "lock", 0, isolation_level=None, check_same_thread=False)
            try:
                lock.execute("PRAGMA journal_mode = OFF")
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.Error as error:
                lock.close()
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    raise NotOurs(
                        f"another Headway is using {self.directory}; give each a --state-dir"
                    ) from None
                raise
            self._lock = lock
        with contextlib.suppress(OSError):  # a disk that refuses this is reported by the first save
            self.last_writer_crashed = self._in_use.exists()
            self._in_use.touch(0o600)

    def set_aside(self) -> Path:
        """Moves a damaged database out of the way."""
        self.claim()
        with self._writing():
            return self._database.replace(self._database.with_suffix(".damaged"))

    def save(self, prior: Generation, snapshot: Snapshot) -> None:
        self.claim()
        names = {str(number): fingerprint(bundle) for number, bundle in snapshot.models.items()}
        state = {"calibrations": snapshot.calibrations, "counts": snapshot.counts}
        state_json = orjson.dumps(state, option=orjson.OPT_NON_STR_KEYS)
        with self._writing():
            for name, bundle in zip(names.values(), snapshot.models.values(), strict=True):
                if name not in self._whole_models:
                    self._models.mkdir(mode=0o700, exist_ok=True)
                    bundle.save(self._models / name)
                    self._whole_models.add(name)
            self._database.touch(0o600)
            with contextlib.closing(sqlite3.connect(self._database, isolation_level=None)) as database:
                database.execute("PRAGMA secure_delete = ON")
                database.execute("BEGIN IMMEDIATE")
                for statement in _SCHEMA:
                    database.execute(statement)
                row = (fingerprint(prior.predictor), time.time(), orjson.dumps(names), state_json)
                database.execute("REPLACE INTO lineages VALUES (?, ?, ?, ?)", row)
                database.execute("DELETE FROM lineages WHERE prior = ?", [self._inherited_from])
                latest = "SELECT prior FROM lineages ORDER BY saved_at_s DESC LIMIT ?"
                database.execute(
                    f"DELETE FROM lineages WHERE prior != ? AND prior NOT IN ({latest})",
                    (row[0], _KEPT_PRIORS),
                )
                _write_observations(database, snapshot.observations)
                lineages = database.execute("SELECT models FROM lineages").fetchall()
                database.execute("COMMIT")
            self._sweep({name for (models,) in lineages for name in orjson.loads(models).values()})

    def close(self) -> None:
        if self._lock:
            with contextlib.suppress(OSError):
                self._in_use.unlink()
            self._lock.close()
            self._lock = None

    def _read_lineage(self, prior: Generation, names: dict[str, str], state: dict[str, Any]) -> Stored:
        calibrations = {
            number: Calibration.from_rows(list(map(upgrade_row, rows)))
            for number, rows in state["calibrations"].items()
        }
        stored = Stored([Generation(prior.predictor, 0, calibrations["0"])], Counts(**state["counts"]))
        for number, name in names.items():
            try:
                bundle = Bundle.load(self._models / name)
            except BundleError as error:
                stored.lost_models.append(str(error))
            else:
                self._whole_models.add(name)
                stored.generations.append(Generation(bundle, int(number), calibrations[number]))
        return stored

    def _sweep(self, named: set[str]) -> None:
        """Removes retired and half-written bundles. One that is damaged, or of a newer format, stays."""
        self._whole_models &= named
        for path in self._models.glob("[0-9a-f]" * 16):
            if path.name not in named:
                with contextlib.suppress(BundleError, OSError):
                    if (manifest := path / "manifest.json").exists():
                        read_files(path)
                        manifest.unlink()
                    shutil.rmtree(path)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        path = self._database
        try:
            if not path.exists():
                yield None
                return
            # Not read-only: after a crash, the first reader rolls back the unfinished save.
            with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    raise NotOurs(
                        f"{path} has format version {version}; this Headway reads up to {FORMAT_VERSION}"
                    )
                yield database if version else None
        except (OSError, sqlite3.OperationalError) as error:
            raise NotOurs(f"cannot read {path}: {_cause(error)}") from None
        except (sqlite3.DatabaseError, ValueError, TypeError, KeyError, AttributeError):
            raise Damaged(f"{path} is damaged") from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, BundleError) as error:
            raise StoreError(f"cannot write to {self.directory}: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    error = error.__cause__ or error
    return (isinstance(error, OSError) and error.strerror) or str(error)


def _write_observations(database: sqlite3.Connection, observations: Sequence[Observation]) -> None:
    wanted = {each.at_ns: each for each in observations}
    present = {at_ns for (at_ns,) in database.execute("SELECT at_ns FROM observations")}
    database.executemany("DELETE FROM observations WHERE at_ns = ?", zip(present - wanted.keys()))
    new_rows = (_row(wanted[at_ns]) for at_ns in wanted.keys() - present)
    database.executemany("INSERT INTO observations VALUES (?, ?, ?, ?, ?)", new_rows)


def _row(each: Observation) -> tuple[int, int, bytes, bytes, bytes]:
    details = [list(each.kind), each.features.model, each.token_limit, each.tokens, each.ending]
    return each.at_ns, FEATURES_VERSION, each.features.ngrams, each.features.counts, orjson.dumps(details)


def _observation(at_ns: int, _version: int, ngrams: bytes, counts: bytes, details: bytes) -> Observation:
    kind, model, token_limit, tokens, ending = orjson.loads(details)
    return Observation(
        at_ns,
        Kind(*kind),
        Features(ngrams, upgrade_counts(counts), model),
        token_limit,
        tokens,
        Ending(ending),
    )
