"""How often GPUs are read, and how long a reading holds. Tests shorten these; users cannot."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TelemetryTimings:
    interval_s: float = 1.0
    stale_after_s: float = 5.0
    quiet_s: float = 60.0  # a GPU is failing until it has shown no fault for this long
    idle_sidecar_s: float = 5.0  # between fetches from a sidecar that has no readings to give
    max_backends_on_loop: int = 64  # for fewer, a thread takes about as long as the summary
