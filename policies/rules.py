"""The operator's choices, as plain values."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from policies.job import ServiceClass


@dataclass(frozen=True, slots=True)
class ClassRules:
    max_wait_s: float
    weight: float  # under `weighted`
    floor: float  # under `fair`: the share of backend time that higher classes cannot take from it
    deadline_s: float  # under `deadline`, for a request that names none


DEFAULT_CLASSES: Mapping[ServiceClass, ClassRules] = {
    ServiceClass.INTERACTIVE: ClassRules(max_wait_s=600.0, weight=50.0, floor=0.0, deadline_s=30.0),
    ServiceClass.STANDARD: ClassRules(max_wait_s=600.0, weight=30.0, floor=0.1, deadline_s=120.0),
    ServiceClass.BATCH: ClassRules(max_wait_s=math.inf, weight=20.0, floor=0.05, deadline_s=3600.0),
}


@dataclass(frozen=True, slots=True)
class PauseRules:
    max_pauses: int = 3
    max_paused_s: float = 30.0  # load balancers cut a stream that is silent for 60 s
    reader_grace_s: float = 2.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    stretch: float = 6.0  # more helps short requests a little, and hurts the p99
    max_requests: int = 10_000
    max_bytes: int = 2**30
    max_warm_wait_s: float = 60.0  # how long others may wait for the sake of a loaded model or cached prompt
    pausing: PauseRules | None = None  # None never stops a running job
    classes: Mapping[ServiceClass, ClassRules] = field(default_factory=lambda: DEFAULT_CLASSES)


# Refuses nobody, so that policies can be compared on the same requests.
UNLIMITED = Rules(
    max_requests=sys.maxsize,
    classes={name: replace(rules, max_wait_s=math.inf) for name, rules in DEFAULT_CLASSES.items()},
)
