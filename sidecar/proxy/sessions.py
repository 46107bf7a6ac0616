"""Tells which earlier request a prompt goes on from, and so which run it belongs to. It keeps only hashes.

A step is found by its last two turns, so a client may prune older ones, or change the start of its system
prompt. Turns are sampled, not read. Only a session header can follow a run through a compaction.
"""

import itertools
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from policies.bounded import Recent
from policies.job import Job, JobState, Phase
from policies.runs import MAX_RUNS
from predictor import Prompt, Turn
from sidecar.protocols.blocks import Blocks
from sidecar.protocols.reading import BYTES_PER_TOKEN

_SAMPLE_CHARS = 128
_MAX_NEW_TURNS = 64  # in one step
_MAX_TURNS = 2048  # that are compared, from the start


@dataclass(slots=True, eq=False)
class Step:
    session: int
    number: int
    state: JobState
    digests: Sequence[int]  # of its turns
    last_turn: tuple[int, int]  # its length, and a hash of its end
    blocks: Blocks | None = None  # if it has not been hashed yet: those of a step that it wholly repeats


class Sessions:
    def __init__(self) -> None:
        self._latest: Recent[int, Step] = Recent(MAX_RUNS)  # by session
        self._marks: Recent[int, tuple[int, int]] = Recent(4 * MAX_RUNS)  # a step's session and number
        self._numbers = itertools.count()

    def recognise(self, job: Job, prompt: Prompt, owner: Hashable, name: str | None) -> Step:
        """Sets the job's `session` and `unchanged_tokens`. `name` is from a session header."""
        turns = prompt.turns
        first = int(len(turns) > 1 and turns[0].role == "system")
        # The end of the system prompt, since some agents open theirs with a nonce.
        scope = hash((owner, job.tenant, prompt.model, name, turns[0].text[-_SAMPLE_CHARS:] * first))
        opening = hash((scope, turns[first].text[:_SAMPLE_CHARS]))
        mark = self._known_mark(turns, first, opening)
        earlier = self._idle(scope if mark is None and name else mark)

        digests = array("q", map(_digest, turns[:_MAX_TURNS]))
        digests[0] = hash((digests[0], prompt.tool_count, turns[0].text if first else ""))
        last_turn = len(turns[-1].text), hash(turns[-1].text[-_SAMPLE_CHARS:])
        number = next(self._numbers)
        step = Step(earlier.session if earlier else number, number, job.state, digests, last_turn)
        if earlier and digests[: len(earlier.digests)] == earlier.digests:
            step.blocks = earlier.blocks
        elif earlier and not (len(turns) == first + 1 and _has_grown(turns[-1], earlier)):
            job.unchanged_tokens = _unchanged_tokens(job, turns, digests, earlier.digests)
        job.session, self._latest[step.session] = step.session, step

        # The turn before the last too, since some clients add a reminder that the next step leaves out.
        marks = [_mark(turns, first, end, opening) for end in (len(turns) - 1, len(turns)) if end > first]
        for mark in (*marks, *([scope] if name else []), *([opening] if len(turns) == first + 1 else [])):
            self._marks[mark] = step.session, number
        return step

    def _known_mark(self, turns: Sequence[Turn], first: int, opening: int) -> int | None:
        for end in itertools.islice(range(len(turns), first, -1), _MAX_NEW_TURNS):
            if (mark := _mark(turns, first, end, opening)) in self._marks:
                return mark
        earlier = self._idle(opening) if len(turns) == first + 1 else None
        return opening if earlier and _has_grown(turns[-1], earlier) else None

    def _idle(self, mark: int | None) -> Step | None:
        """None if the session is busy with that step, or has gone on from it: the request is then a fork."""
        if mark is None or mark not in self._marks:
            return None
        session, number = self._marks[mark]
        step = self._latest.get(session)
        return step if step and step.number == number and step.state.phase is Phase.DONE else None


def _digest(turn: Turn) -> int:
    role, text = turn
    return hash((role, len(text), text[:_SAMPLE_CHARS], text[-_SAMPLE_CHARS:]))


def _mark(turns: Sequence[Turn], first: int, end: int, opening: int) -> int:
    return hash((opening, end, *map(_digest, turns[max(end - 2, first) : end])))


def _has_grown(turn: Turn, earlier: Step) -> bool:
    """A client of a completions route adds to its one text."""
    length, ending = earlier.last_turn
    return hash(turn.text[max(length - _SAMPLE_CHARS, 0) : length]) == ending


def _unchanged_tokens(job: Job, turns: Sequence[Turn], digests: Sequence[int], earlier: Sequence[int]) -> int:
    same = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, digests, earlier)))
    changed_tokens = sum(len(turn.text) for turn in turns[same:]) // BYTES_PER_TOKEN
    return max(job.prompt_tokens - changed_tokens, 0) if same else 0
