"""A workload: request bodies, and when each is sent."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import orjson

from policies.simulation import arrivals
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.records import read_records

Body = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Request:
    arrival_s: float  # from the start of the run
    body: Body  # `messages` or `prompt`, and any other fields of a chat request


def bundled_bodies() -> list[Body]:
    prompts = resources.files(__package__).joinpath("prompts.txt").read_text(encoding="utf-8")
    return [{"prompt": prompt} for prompt in prompts.splitlines()]


def read_bodies(path: str) -> list[Body]:
    """The request bodies in a user's file. Raises `BadInput`."""
    bodies: list[Body] = []
    for record in read_records([path]):
        field, kind = ("messages", list) if "messages" in record.body else ("prompt", str)
        if not (record.body.get(field) and isinstance(record.body[field], kind)):
            raise record.error('expected "messages" (a list) or "prompt" (text), not empty')
        bodies.append(record.body)
    if not bodies:
        raise BadInput(f"{printable(path)} holds no requests")
    return bodies


def plan(
    bodies: Sequence[Body],
    count: int,
    *,
    seed: int = 0,
    rate_per_s: float | None = None,
    max_tokens: int | None = None,
) -> list[Request]:
    """Draw `count` requests: a burst, or Poisson arrivals if there is a rate.

    `max_tokens` replaces each body's own limit.
    """
    times_s = arrivals.burst() if rate_per_s is None else arrivals.poisson(rate_per_s, seed)
    drawn = itertools.islice(arrivals.shuffled(bodies, seed), count)
    return [
        Request(arrival_s, body if max_tokens is None else _limited(body, max_tokens))
        for arrival_s, body in zip(times_s, drawn, strict=False)
    ]


def _limited(body: Body, max_tokens: int) -> Body:
    rest = {name: value for name, value in body.items() if name != "max_completion_tokens"}
    return rest | {"max_tokens": max_tokens}


def fingerprint(workload: Sequence[Request]) -> str:
    """Equal for equal workloads, so that only like runs are compared."""
    digest = hashlib.sha256()
    for request in workload:
        # Rounded, because the last bit of a logarithm differs between platforms.
        digest.update(orjson.dumps([round(request.arrival_s, 6), request.body], option=orjson.OPT_SORT_KEYS))
    return digest.hexdigest()[:16]
