"""The operator's choices, as plain values."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from policies.job import ServiceClass


class Routing(StrEnum):
    EXPECTED_FINISH = "expected-finish"
    ROUND_ROBIN = "round-robin"
    LEAST_REQUESTS = "least-requests"


class SplitMode(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


@dataclass(frozen=True, slots=True)
class ClassConfig:
    weight: float  # under `weighted`
    floor: float  # under `fair`: the share of backend time that higher classes cannot take from it
    deadline_s: float  # under `deadline`, for a request that names none
    max_wait_s: float = math.inf  # for operators who want to shed load
    ttft_s: float = math.inf  # the target for the first token, from arrival
    token_s: float = math.inf  # the target for the mean time between the tokens after it

    def is_met(self, first_token_s: float, total_s: float, output_tokens: float) -> bool:
        """Whether a whole answer met both targets. Both times count from its arrival."""
        decode_s = total_s - first_token_s
        return first_token_s <= self.ttft_s and (
            output_tokens <= 1 or decode_s <= self.token_s * (output_tokens - 1)
        )


DEFAULT_CLASSES: Mapping[ServiceClass, ClassConfig] = {
    ServiceClass.INTERACTIVE: ClassConfig(weight=50.0, floor=0.0, deadline_s=30.0, ttft_s=2.0, token_s=0.1),
    ServiceClass.AGENT: ClassConfig(weight=40.0, floor=0.1, deadline_s=120.0, ttft_s=10.0, token_s=0.25),
    ServiceClass.STANDARD: ClassConfig(weight=30.0, floor=0.1, deadline_s=120.0, ttft_s=10.0, token_s=0.25),
    ServiceClass.BATCH: ClassConfig(weight=20.0, floor=0.05, deadline_s=3600.0),
}


@dataclass(frozen=True, slots=True)
class PauseConfig:
    max_pauses: int = 3
    max_paused_s: float = 30.0  # load balancers cut a stream that is silent for 60 s
    reader_grace_s: float = 2.0


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    stretch: float = 6.0  # simulated at load 0.74, this puts the p99 at 1.02 times FIFO's, and 10 at 1.13
    routing: Routing = Routing.EXPECTED_FINISH
    split_mode: SplitMode = SplitMode.AUTO
    min_split_tokens: int = 0  # uncached
    max_requests: int = 10_000
    max_bytes: int = 2**30
    max_warm_wait_s: float = 600.0  # the most that others wait for a loaded model or a cached prompt
    pausing: PauseConfig | None = None  # None never stops a running job
    classes: Mapping[ServiceClass, ClassConfig] = field(default_factory=lambda: DEFAULT_CLASSES)


# Refuses nobody, so that policies can be compared on the same requests.
UNLIMITED = SchedulerConfig(max_requests=sys.maxsize)
