"""A router that clients tell about their runs. It is a baseline, with knowledge that no proxy has."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence

from policies.simulation.workload import Request


class RunRouter:
    """Keeps each run on one engine, and at most `max_runs` of them active on each.

    A run is active from its first request to its last; with `releases`, only until it waits for a person.
    """

    def __init__(
        self, requests: Sequence[Request], engines: Sequence[str], max_runs: float, *, releases: bool
    ) -> None:
        self._requests, self._max_runs, self._releases = requests, max_runs, releases
        self._last_places = {request.session: place for place, request in enumerate(requests)}
        self._counts = Counter(dict.fromkeys(engines, 0))
        self._homes: dict[Hashable, str] = {}
        self._active: set[Hashable] = set()
        self._waiting: deque[int] = deque()

    def arrived(self, place: int) -> Iterator[tuple[int, str | None]]:
        """The requests that go on now, each with its engine if it must have one."""
        session = self._requests[place].session
        if session is None or session in self._active:
            yield place, self._homes.get(session)
        else:
            self._waiting.append(place)
            yield from self._admit()

    def ended(self, place: int) -> Iterator[tuple[int, str | None]]:
        request = self._requests[place]
        is_over = place == self._last_places[request.session] or (self._releases and not request.calls_tool)
        if is_over and request.session in self._active:
            self._active.remove(request.session)
            self._counts[self._homes[request.session]] -= 1
            yield from self._admit()

    def _admit(self) -> Iterator[tuple[int, str]]:
        while self._waiting and min(self._counts.values()) < self._max_runs:
            session = self._requests[place := self._waiting.popleft()].session
            if self._counts.get(self._homes.get(session, ""), math.inf) >= self._max_runs:
                self._homes[session] = min(self._counts, key=self._counts.__getitem__)
            self._active.add(session)
            self._counts[self._homes[session]] += 1
            yield place, self._homes[session]
