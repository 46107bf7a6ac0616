"""A workload: request bodies, and when each is sent."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import orjson

from policies.simulation import arrivals
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.records import Record, read_records
from sidecar.tools.records.fields import RUN_FIELDS
from sidecar.tools.records.runs import run_name, runs_in

Body = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Request:
    arrival_s: float  # from the start of the workload; for a later step, from the end of the one before
    body: Body  # `messages` or `prompt`, and any other fields of a chat request
    step: int | None = None  # in an agent's run, from 0. A run's steps are listed in a row


class ScriptedStep(NamedTuple):
    gap_s: float  # after the step before
    body: Body


class Script(NamedTuple):
    """What one client sends: an agent's run, or a lone request."""

    steps: Sequence[ScriptedStep]
    is_run: bool = False


def bundled_bodies() -> list[Body]:
    prompts = resources.files(__package__).joinpath("prompts.txt").read_text(encoding="utf-8")
    return [{"prompt": prompt} for prompt in prompts.splitlines()]


def read_scripts(path: str) -> list[Script]:
    """The requests and runs in a user's file. Raises `BadInput`."""
    records = list(read_records([path]))
    if not records:
        raise BadInput(f"{printable(path)} holds no requests")
    labels = RUN_FIELDS if any(map(run_name, records)) else frozenset()
    bodies = [_body(record, labels) for record in records]
    return [
        Script(
            [ScriptedStep(gap_s, bodies[place]) for place, gap_s in run],
            bool(run_name(records[run[0].place])),
        )
        for run in runs_in(records, [None] * len(records))
    ]


def _body(record: Record, labels: frozenset[str]) -> Body:
    field, kind = ("messages", list) if "messages" in record.body else ("prompt", str)
    if not (record.body.get(field) and isinstance(record.body[field], kind)):
        raise record.error('expected "messages" (a list) or "prompt" (text), not empty')
    return {name: value for name, value in record.body.items() if name not in labels}


def plan(
    population: Sequence[Body | Script],
    count: int,
    *,
    seed: int = 0,
    rate_per_s: float | None = None,
    max_tokens: int | None = None,
) -> list[Request]:
    """Draw `count` requests or whole runs. They start in a burst, or as Poisson arrivals if there is a rate.

    `max_tokens` replaces each body's own limit.
    """
    times_s = arrivals.burst() if rate_per_s is None else arrivals.poisson(rate_per_s, seed)
    scripts = [each if isinstance(each, Script) else Script([ScriptedStep(0.0, each)]) for each in population]
    drawn = itertools.islice(arrivals.shuffled(scripts, seed), count)
    return [
        Request(
            gap_s if step else start_s,
            body if max_tokens is None else _limited(body, max_tokens),
            step if script.is_run else None,
        )
        for start_s, script in zip(times_s, drawn, strict=False)
        for step, (gap_s, body) in enumerate(script.steps)
    ]


def clients(workload: Sequence[Request]) -> list[list[int]]:
    """The places of each run's steps, or the one place of a lone request."""
    starts = [place for place, request in enumerate(workload) if not request.step]
    return [list(range(start, end)) for start, end in itertools.pairwise([*starts, len(workload)])]


def agent_runs(workload: Sequence[Request]) -> list[list[int]]:
    return [places for places in clients(workload) if workload[places[0]].step is not None]


def _limited(body: Body, max_tokens: int) -> Body:
    rest = {name: value for name, value in body.items() if name != "max_completion_tokens"}
    return rest | {"max_tokens": max_tokens}


def fingerprint(workload: Sequence[Request]) -> str:
    """Equal for equal workloads, so that only like runs are compared."""
    digest = hashlib.sha256()
    for request in workload:
        # Rounded, because the last bit of a logarithm differs between platforms.
        digest.update(orjson.dumps([round(request.arrival_s, 6), request.body], option=orjson.OPT_SORT_KEYS))
        if request.step is not None:
            digest.update(b"%d" % request.step)
    return digest.hexdigest()[:16]
