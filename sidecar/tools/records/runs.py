"""Which records are the steps of one agent's run, in what order, and how far apart."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sidecar.tools.records.record import Record

_LONGEST_GAP_S = 10**7
_RESULT_FIELDS = frozenset({"request", "latency_s"})  # of a --rows file, where `run` names what was compared


class Step(NamedTuple):
    place: int  # among the records
    gap_s: float  # from the end of the step before; 0 for the first


def run_name(record: Record) -> str:
    """Empty if the record belongs to no run. Raises `BadInput`."""
    if isinstance(record.body.get("run"), bool | list | dict):
        raise record.wrong("run", "a name or a number")
    return "" if record.body.keys() >= _RESULT_FIELDS else record.label("run")


def runs_in(records: Sequence[Record], arrivals_s: Sequence[float | None]) -> list[list[Step]]:
    """In order of appearance. A record of no run stands alone. Raises `BadInput`."""
    runs: dict[Hashable, list[int]] = {}
    for place, record in enumerate(records):
        name = run_name(record)
        runs.setdefault((record.file, name) if name else place, []).append(place)

    def gap_s(before: int, place: int) -> float:
        record, earlier_s, later_s = records[place], arrivals_s[before], arrivals_s[place]
        if (given_s := record.optional_amount("gap_s")) is not None:
            if given_s > _LONGEST_GAP_S:
                raise record.error(f'"gap_s" is over {_LONGEST_GAP_S:,}')
            return given_s
        if earlier_s is None or later_s is None:
            return 0.0
        return max(later_s - earlier_s - (records[before].optional_amount("api_s") or 0.0), 0.0)

    return [
        [
            Step(places[0], 0.0),
            *(Step(place, gap_s(before, place)) for before, place in itertools.pairwise(places)),
        ]
        for places in (_in_order(each, records, arrivals_s) for each in runs.values())
    ]


def _in_order(places: list[int], records: Sequence[Record], arrivals_s: Sequence[float | None]) -> list[int]:
    """By step; or else by arrival; or else as written."""
    if len(places) == 1 or all(records[place].body.get("step") is None for place in places):
        is_timed = all(arrivals_s[place] is not None for place in places)
        return sorted(places, key=lambda place: arrivals_s[place] or 0.0) if is_timed else places
    by_step: dict[float, int] = {}
    for place in places:
        record = records[place]
        if (first := by_step.setdefault(step := record.amount("step"), place)) != place:
            raise record.error(
                f'run "{run_name(record)}" already has a step {step:g}, on line {records[first].line}'
            )
    return [by_step[step] for step in sorted(by_step)]
