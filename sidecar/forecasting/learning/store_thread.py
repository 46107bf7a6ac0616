"""Runs the store on a thread of its own, and turns each kind of trouble with it into one line of the log."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from sidecar.config import Settings
from sidecar.forecasting.learning.store import Damaged, NotOurs, Snapshot, Store, Stored, StoreError
from sidecar.forecasting.lineage import Generation

log = logging.getLogger("headway")


class StoreThread:
    def __init__(self, settings: Settings, prior: Generation) -> None:
        self._store = Store(settings.state_directory())
        self._settings, self._prior = settings, prior
        self._thread = ThreadPoolExecutor(1, "state")  # one, so that saves land in order
        self.directory = self._store.directory
        self.writes = settings.learning
        self.problem: str | None = None

    async def load(self) -> Stored:
        return await asyncio.wrap_future(self._thread.submit(self._load))

    async def save(self, snapshot: Snapshot) -> bool:
        """False if it is worth trying again later."""
        return await asyncio.wrap_future(self._thread.submit(self._save, snapshot))

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._store.close))
        self._thread.shutdown()

    def _load(self) -> Stored:
        stored = Stored([self._prior])
        try:
            try:
                stored = self._store.load(
                    self._prior,
                    is_bundled=not (self._settings.model or self._settings.predictor),
                    with_observations=self._settings.keep_observations,
                )
            except Damaged as damage:
                if not self.writes:
                    raise
                log.error(f"{damage}; moved it to {self._store.set_aside().name}, and learning starts afresh")
            if stored.lost_models:
                number = stored.generations[-1].number
                log.error(
                    f"cannot load a learned model, so generation {number} serves: {stored.lost_models[-1]}"
                )
            if self.writes:
                self._store.claim()
                if self._store.last_writer_crashed:
                    log.warning("the last run did not stop cleanly; going on from its last whole save")
        except StoreError as error:
            self._report(error)
        return stored

    def _save(self, snapshot: Snapshot) -> bool:
        try:
            self._store.save(self._prior, snapshot)
        except StoreError as error:
            self._report(error)
            return False
        if self.problem:
            self.problem = None
            log.info(f"saving to {self.directory} again")
        return True

    def _report(self, error: StoreError) -> None:
        if not self.problem:
            outcome = (
                "learning goes on in memory only" if self._settings.learning else "nothing learned is used"
            )
            log.warning(f"{error}; {outcome}")
        self.problem = str(error)
        if isinstance(error, NotOurs):
            self.writes = False
