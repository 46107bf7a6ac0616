"""Each field of each event of each API, in turn, holds a value of every other type."""

import copy

import pytest

from tests.fuzz.inputs import places_in
from tests.fuzz.targets.continuations import WAYS, attempts_of, continued
from tests.support.dialects import DIALECTS


def damaged(dialect, event):
    for place in range(len([*places_in(event)])):
        for value in (None, 1, "a", [{}], {"a": []}):
            parent, key = [*places_in(odd := copy.deepcopy(event))][place]
            parent[key] = value
            yield dialect.frame(odd)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
def test_no_event_from_a_backend_raises(dialect):
    first, second = attempts_of(dialect)
    frames = [*map(dialect.frame, first + second)]
    for place, event in enumerate(first + second):
        for frame in damaged(dialect, event):
            odd = [*frames[:place], frame, *frames[place + 1 :]]
            continued(dialect, WAYS[place % 2], [b"".join(odd[: len(first)])], [b"".join(odd[len(first) :])])
