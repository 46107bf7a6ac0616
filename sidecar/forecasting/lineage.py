"""The models that can serve: the prior, then those learned from it, each with its own calibration."""

import hashlib
from dataclasses import dataclass, field

from predictor import Predictor
from predictor.bundle import Bundle
from predictor.learning.calibration import Calibration


@dataclass(slots=True, eq=False)
class Generation:
    """A calibration corrects one model's errors, so the two are swapped and rolled back together."""

    predictor: Predictor
    number: int = 0  # 0 is the prior
    calibration: Calibration = field(default_factory=Calibration)


@dataclass(slots=True)
class Counts:
    answers: int = 0  # that calibration has learned from
    promoted: int = 0
    rejected: int = 0
    failed: int = 0
    rollbacks: int = 0


def fingerprint(predictor: Predictor) -> str:
    """The same for the same model, wherever it is loaded from."""
    kind = type(predictor)
    content = (
        predictor.graph if isinstance(predictor, Bundle) else f"{kind.__module__}:{kind.__name__}".encode()
    )
    return hashlib.sha256(content).hexdigest()[:16]
