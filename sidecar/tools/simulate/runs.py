"""Links the requests of a trace or a log into runs, each a closed loop."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from policies.job import Outcome
from policies.simulation.workload import Request, as_run, closed_loops
from sidecar.tools.records import Record
from sidecar.tools.records.runs import Step, run_name
from sidecar.tools.simulate.served import Entry

_TOOL_STOPS = ("tool_use", "tool_calls")  # Anthropic's word and OpenAI's


def logged_runs(entries: Sequence[Entry]) -> list[list[Step]]:
    """`entries` are in order of arrival. A run's number is used again after a restart."""
    runs: list[list[Step]] = []
    latest: dict[Hashable, list[Step]] = {}
    for place, entry in enumerate(entries):
        name = run_name(entry.record)
        key = entry.record.file, entry.record.label("tenant"), name
        if name and (run := latest.get(key)) and _goes_on(before := entries[run[-1].place], entry):
            run.append(Step(place, max(entry.arrival_s - before.ended_s, 0.0)))
        else:
            latest[key] = [Step(place, 0.0)]
            runs.append(latest[key])
    return runs


def _goes_on(before: Entry, entry: Entry) -> bool:
    earlier, later = (each.record.optional_amount("step") or 0.0 for each in (before, entry))
    is_retry = later == earlier and before.record.label("outcome") != Outcome.COMPLETED
    return later > earlier or is_retry


def linked(
    runs: Sequence[Sequence[Step]], requests: Sequence[Request], records: Sequence[Record], least_steps: int
) -> tuple[list[Request], list[Record]]:
    """Each run's steps in a row, the runs in order of their starts; and the record of each."""
    runs = sorted(runs, key=lambda run: requests[run[0].place].arrival_s)
    loops = (
        _loop(run, session, requests, records)
        if len(run) >= least_steps and run_name(records[run[0].place])
        else [requests[run[0].place]]
        for session, run in enumerate(runs)
    )
    return closed_loops(loops, think_s=None), [records[step.place] for step in itertools.chain(*runs)]


def _loop(
    run: Sequence[Step], session: int, requests: Sequence[Request], records: Sequence[Record]
) -> list[Request]:
    steps: list[Request] = []
    for place, gap_s in run:
        request, record = requests[place], records[place]
        has_shrunk = bool(steps) and request.prompt_tokens < steps[-1].prompt_tokens
        steps.append(
            replace(
                request,
                arrival_s=gap_s if steps else request.arrival_s,
                output_tokens=max(request.output_tokens, 1),  # an empty answer is no embedding
                session=session,
                unchanged_tokens=_unchanged_tokens(record, has_shrunk),
                calls_tool=record.body.get("called_tool") is True
                or record.label("stop").lower() in _TOOL_STOPS,
            )
        )
    return steps if any(step.blocks for step in steps) else as_run(steps, session)


def _unchanged_tokens(record: Record, has_shrunk: bool) -> float:
    """Unless the record says, a prompt extends the last. One that shrank was rewritten."""
    if (tokens := record.optional_amount("prefix_tokens")) is not None:
        return tokens
    return (record.optional_amount("cached_tokens") or 0.0) if has_shrunk else math.inf
