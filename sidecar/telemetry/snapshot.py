"""A machine's GPU readings at one moment, and the JSON in which a sidecar publishes them."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpu_probe.readings import Reading
from sidecar.text import printable

GPUS_PATH = "/headway/gpus"
MAX_GPUS = 64
_MAX_NAME_CHARS, _MAX_PROBLEM_CHARS, _MAX_NUMBER = 96, 300, 2**63


@dataclass(frozen=True, slots=True)
class Snapshot:
    readings: tuple[Reading, ...] = ()
    taken_s: float = 0.0  # by this process's monotonic clock
    problem: str | None = None


class _Document(BaseModel):
    """Fields may be added within a version."""

    model_config = ConfigDict(strict=True, defer_build=True)

    version: Literal[1]
    age_s: float = Field(ge=0, allow_inf_nan=False)  # two machines' clocks need not agree
    gpus: list[Reading] = Field(max_length=MAX_GPUS)
    problem: str | None = None


def encode(snapshot: Snapshot, now_s: float) -> dict[str, object]:
    return {
        "version": 1,
        "age_s": round(now_s - snapshot.taken_s, 3) if snapshot.readings else 0.0,
        "gpus": [dataclasses.asdict(each) for each in snapshot.readings],
        "problem": snapshot.problem,
    }


def decode(body: bytes, asked_s: float) -> Snapshot:
    """Trusts nothing in it. Raises ValueError, with a message that quotes none of it."""
    try:
        document = _Document.model_validate_json(body)
    except ValidationError as error:
        if any(each["loc"] == ("version",) for each in error.errors()):
            raise ValueError("they are not in version 1 of the format") from None
        raise ValueError("they are garbled") from None
    if len({each.index for each in document.gpus}) < len(document.gpus):
        raise ValueError("they list a GPU twice")
    problem = printable(document.problem[:_MAX_PROBLEM_CHARS]) if document.problem else None
    return Snapshot(tuple(map(_checked, document.gpus)), asked_s - document.age_s, problem)


def _checked(reading: Reading) -> Reading:
    limits = {"index": MAX_GPUS - 1, "utilisation_ratio": 1}
    for field in dataclasses.fields(reading):
        value = getattr(reading, field.name)
        if isinstance(value, int | float) and not 0 <= value <= limits.get(field.name, _MAX_NUMBER):
            raise ValueError(f"they give an impossible {field.name}")
    throttles = reading.throttles and tuple(dict.fromkeys(reading.throttles))
    return dataclasses.replace(reading, name=printable(reading.name[:_MAX_NAME_CHARS]), throttles=throttles)
