"""Made-up GPU readings that follow a simulated engine's load, published as a sidecar would."""

import time

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from gpu_probe.readings import Reading, Throttle
from policies.simulation.batching_engine import BatchingEngine
from sidecar.telemetry.snapshot import Snapshot, encode

_MEMORY_BYTES, _RESERVED_SHARE = 24 * 2**30, 0.9
_IDLE_W, _LIMIT_W = 60.0, 300.0
_IDLE_C, _BUSY_C, _THROTTLED_C = 38.0, 72.0, 89.0
_TOP_MHZ, _THROTTLED_SPEED = 1800.0, 0.55


class SimulatedGpu:
    def __init__(self, engine: BatchingEngine) -> None:
        self._engine = engine
        self._full_speed = engine.spec
        self._throttled = False

    def throttle(self, throttled: bool) -> None:
        """The engine slows by as much as the clock."""
        self._throttled = throttled
        self._engine.spec = self._full_speed.scaled(_THROTTLED_SPEED if throttled else 1.0)

    async def publish(self, _: Request) -> Response:
        now_s = time.monotonic()
        return JSONResponse(encode(Snapshot((self._read(now_s),), now_s), now_s))

    def _read(self, now_s: float) -> Reading:
        running = self._engine.stats(now_s).running
        load = running / (running + 1)
        speed = _THROTTLED_SPEED if self._throttled else 1.0
        return Reading(
            index=0,
            name="Simulated GPU",
            utilisation_ratio=round(load**0.25, 2),
            memory_used_bytes=int(_MEMORY_BYTES * _RESERVED_SHARE),
            memory_total_bytes=_MEMORY_BYTES,
            power_w=round(_IDLE_W + (_LIMIT_W - _IDLE_W) * load * speed, 1),
            power_limit_w=_LIMIT_W,
            temperature_c=_THROTTLED_C if self._throttled else round(_IDLE_C + (_BUSY_C - _IDLE_C) * load),
            clock_mhz=round(_TOP_MHZ * speed),
            max_clock_mhz=_TOP_MHZ,
            throttles=(Throttle.THERMAL,) if self._throttled else (),
            corrected_errors=0,
            uncorrected_errors=0,
        )
