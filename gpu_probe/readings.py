"""What one GPU said at one moment. A field is None if the GPU does not have it, or would not say."""

from dataclasses import dataclass
from enum import StrEnum, auto


class Throttle(StrEnum):
    """Why clocks are held down. Being idle, or at the clocks that an operator set, is not throttling."""

    POWER_CAP = auto()  # how a healthy GPU runs under full load, so it is no slowdown
    THERMAL = auto()
    POWER_BRAKE = auto()
    HARDWARE = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    index: int  # NVML's, which CUDA_VISIBLE_DEVICES does not change
    name: str = ""
    lost: bool = False  # it has fallen off the bus, or needs a reset
    mig: bool = False
    utilisation_ratio: float | None = None  # of the time in which any kernel ran: one request can make it 1
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None  # of the multiprocessors
    max_clock_mhz: float | None = None
    throttles: tuple[Throttle, ...] | None = None
    corrected_errors: int | None = None  # ECC errors since the driver was loaded
    uncorrected_errors: int | None = None

    @property
    def slowdowns(self) -> tuple[Throttle, ...]:
        return tuple(each for each in self.throttles or () if each is not Throttle.POWER_CAP)

    @property
    def speed_share(self) -> float | None:
        """Of its top clock, while heat or a fault slows it; otherwise 1, however low the clock."""
        if self.throttles is None:
            return None
        if not self.slowdowns:
            return 1.0
        if self.clock_mhz is not None and self.max_clock_mhz:
            return min(self.clock_mhz / self.max_clock_mhz, 1.0)
        # NVML documents a hardware slowdown as halving the clock, or worse.
        return 0.5 if {Throttle.HARDWARE, Throttle.POWER_BRAKE} & set(self.throttles) else None
