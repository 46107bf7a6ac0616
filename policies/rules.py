"""The operator's choices, as plain values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from policies.job import ServiceClass


@dataclass(frozen=True, slots=True)
class ClassRules:
    max_wait_s: float = math.inf


@dataclass(frozen=True, slots=True)
class Rules:
    stretch: float = 10.0
    max_requests: int = 10_000
    classes: Mapping[ServiceClass, ClassRules] = field(
        default_factory=lambda: dict.fromkeys(ServiceClass, ClassRules())
    )
