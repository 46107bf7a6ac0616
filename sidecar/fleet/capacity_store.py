"""What has been learned of each backend's capacity, kept in the state directory for the next run.

The figures are only starting points, so losing the file costs nothing but finding them again.
"""

import asyncio
import logging
import os
import tempfile
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError

from policies.bounded import Recent

log = logging.getLogger("headway")

FORMAT_VERSION = 1
_MAX_BACKENDS = 256

_Count = Annotated[int, Field(strict=True, ge=1, le=2**16)]


class Learned(BaseModel, frozen=True):
    slots: dict[str, _Count] = {}  # by model queue, where probes found them
    limit: _Count | None = None  # of a batching engine


class _Versioned(BaseModel):
    version: int


class _File(_Versioned):
    backends: dict[str, Learned]


class _NewerFormat(Exception):
    pass


NOTHING = Learned()


class CapacityStore:
    """As an async context manager: loads the file, saves changes on a thread, and waits for the last save."""

    def __init__(self, directory: Path, *, writes: bool) -> None:
        self._path, self._writes = directory / "capacity.json", writes
        self._known: Recent[str, Learned] = Recent(_MAX_BACKENDS)
        self._unsaved: dict[str, Learned] = {}
        self._saving: asyncio.Task[None] | None = None
        self._has_warned = False

    async def __aenter__(self) -> Self:
        try:
            self._known = await asyncio.to_thread(self._read)
        except (OSError, _NewerFormat) as error:
            self._warn("read", error)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._saving:
            await self._saving

    def get(self, key: str) -> Learned:
        return self._known.get(key, NOTHING)

    def put(self, key: str, learned: Learned) -> None:
        if learned == self.get(key):
            return
        self._known[key] = learned
        if self._writes:
            self._unsaved[key] = learned
            if self._saving is None or self._saving.done():
                self._saving = asyncio.create_task(self._save())

    async def _save(self) -> None:
        while self._unsaved:
            changes, self._unsaved = self._unsaved, {}
            try:
                await asyncio.to_thread(self._write, changes)
            except (OSError, _NewerFormat) as error:
                self._warn("write", error)

    def _read(self) -> Recent[str, Learned]:
        """Empty for a file that is missing or damaged."""
        known: Recent[str, Learned] = Recent(_MAX_BACKENDS)
        try:
            content = self._path.read_bytes()
            if (version := _Versioned.model_validate_json(content).version) > FORMAT_VERSION:
                raise _NewerFormat(
                    f"it has format version {version}, and this Headway reads {FORMAT_VERSION}"
                )
            known.update(_File.model_validate_json(content).backends)
        except (FileNotFoundError, ValidationError):
            pass
        return known

    def _write(self, changes: dict[str, Learned]) -> None:
        """Reads the file again, since another Headway may keep its own backends there."""
        backends, directory = self._read(), self._path.parent
        backends.update(changes)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=directory, prefix=f".{self._path.name}.")
        try:
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                file.write(_File(version=FORMAT_VERSION, backends=backends).model_dump_json())
            Path(name).replace(self._path)
        finally:
            Path(name).unlink(missing_ok=True)

    def _warn(self, verb: str, error: Exception) -> None:
        if not self._has_warned:
            cause = (isinstance(error, OSError) and error.strerror) or error
            log.warning(f"cannot {verb} {self._path}: {cause}; capacities are found again after a restart")
        self._has_warned = True
