"""Fetches the readings of a backend that is itself a sidecar, and rarely asks any other server."""

import asyncio
import time

import httpx

from sidecar.fleet.backend import Backend
from sidecar.http.client import describe_failure
from sidecar.telemetry.snapshot import GPUS_PATH, Snapshot, decode
from sidecar.telemetry.timings import TelemetryTimings

_TIMEOUT_S, _MAX_BYTES = 2.0, 2**16
_RARELY_S = 900.0  # for a server that is no sidecar


class RemoteFeed:
    def __init__(self, backend: Backend, timings: TelemetryTimings) -> None:
        self.is_sidecar = False
        self._backend = backend
        self._timings = timings
        self._snapshot = Snapshot()
        self._problem: str | None = None
        self._due_s = 0.0
        self._retry_s = 0.0
        self._task: asyncio.Task[None] | None = None

    def latest(self, now_s: float) -> Snapshot:
        snapshot = self._snapshot
        if snapshot.readings and now_s - snapshot.taken_s > self._timings.stale_after_s:
            return Snapshot(problem=self._problem or "its GPU readings are stale")
        return snapshot if snapshot.readings or not self._problem else Snapshot(problem=self._problem)

    def poll(self, now_s: float) -> None:
        """Starts a fetch if one is due."""
        may_ask = self.is_sidecar or self._backend.is_sidecar or self._backend.may_be_asked
        if not self._backend.is_up:  # it may come back as a sidecar
            self._due_s = min(self._due_s, now_s + self._timings.idle_sidecar_s)
        elif now_s >= self._due_s and may_ask and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._fetch(now_s))

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _fetch(self, asked_s: float) -> None:
        try:
            wait_s = self._take(*await self._get(), asked_s)
        except (TimeoutError, httpx.TimeoutException):
            wait_s = self._failed(f"they took over {_TIMEOUT_S:g} s")
        except (httpx.HTTPError, RuntimeError) as error:  # the latter if the backend has just left
            wait_s = self._failed(describe_failure(error))
        except ValueError as error:
            wait_s = self._failed(str(error))
            if not self.is_sidecar:  # some servers answer 200 to any path
                wait_s = _RARELY_S
        self._due_s = time.monotonic() + wait_s

    async def _get(self) -> tuple[int, bytes]:
        body = bytearray()
        async with (
            asyncio.timeout(_TIMEOUT_S),
            self._backend.http.stream("GET", GPUS_PATH, headers={"Accept-Encoding": "identity"}) as response,
        ):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _MAX_BYTES:
                    raise ValueError("they are too large")
        return response.status_code, bytes(body)

    def _take(self, status: int, body: bytes, asked_s: float) -> float:
        """Returns the seconds until the next fetch."""
        if status == httpx.codes.OK:
            self._snapshot = decode(body, asked_s)
            self.is_sidecar, self._problem, self._retry_s = True, None, 0.0
            return 0.0 if self._snapshot.readings else self._timings.idle_sidecar_s
        if status == httpx.codes.NOT_FOUND:
            self.is_sidecar, self._problem, self._snapshot = False, None, Snapshot()
            return _RARELY_S
        wait_s = self._failed(f"{GPUS_PATH} answers {status}")
        return wait_s if self.is_sidecar or httpx.codes.is_server_error(status) else _RARELY_S

    def _failed(self, why: str) -> float:
        self._problem = f"its GPU readings cannot be had: {why}"
        self._retry_s = min(
            2 * self._retry_s or 1.0, self._timings.idle_sidecar_s if self.is_sidecar else _RARELY_S
        )
        return self._retry_s
