"""The states of a request that queues, and every change between them. Nothing else changes a state.

    READING -> WAITING <-> STARTING -> ANSWERING -> SUSPENDED <-> RESUMING
                                           ^--------------------------'

The line that matters is COMMIT. Before it the client has nothing of an answer, so the request can simply
run again. After it, another attempt must continue the text that the client has. An unstreamed request that
we stream commits too, but its client has nothing yet, so it alone can DISCARD its answer, and be STARTING
again. Any state can settle.
"""

from enum import StrEnum, auto

from sidecar.fleet.backend import Backend


class State(StrEnum):
    READING = auto()  # its body
    WAITING = auto()  # for a slot
    STARTING = auto()  # it has a slot, and its backend has yet to answer
    ANSWERING = auto()
    SUSPENDED = auto()  # its answer was paused or broke off, and it waits for a slot again
    RESUMING = auto()  # as STARTING, but for the rest of an answer
    SETTLED = auto()


class Event(StrEnum):
    SUBMIT = auto()
    START = auto()
    COMMIT = auto()  # the backend's response is passed to the client
    DISCARD = auto()
    REQUEUE = auto()
    SETTLE = auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.READING: {Event.SUBMIT: State.WAITING, Event.SETTLE: State.SETTLED},
    State.WAITING: {Event.START: State.STARTING, Event.SETTLE: State.SETTLED},
    State.STARTING: {
        Event.COMMIT: State.ANSWERING,
        Event.REQUEUE: State.WAITING,
        Event.SETTLE: State.SETTLED,
    },
    State.ANSWERING: {
        Event.DISCARD: State.STARTING,
        Event.REQUEUE: State.SUSPENDED,
        Event.SETTLE: State.SETTLED,
    },
    State.SUSPENDED: {Event.START: State.RESUMING, Event.SETTLE: State.SETTLED},
    State.RESUMING: {
        Event.COMMIT: State.ANSWERING,
        Event.DISCARD: State.STARTING,
        Event.REQUEUE: State.SUSPENDED,
        Event.SETTLE: State.SETTLED,
    },
    State.SETTLED: {},
}
_COMMITTED = frozenset({State.ANSWERING, State.SUSPENDED, State.RESUMING})


class InvalidTransition(Exception):
    """A fault in the proxy, never in a client or a backend."""


class Lifecycle:
    """A request's state, and where and when it ran."""

    __slots__ = ("backend", "decoding_since_s", "first_token_s", "started_s", "state")

    def __init__(self) -> None:
        self.state = State.READING
        self.backend: Backend | None = None  # None again while it is WAITING
        self.started_s: float | None = None  # of the attempt on which the answer began, or may begin
        self.first_token_s: float | None = None
        self.decoding_since_s: float | None = None  # the running attempt's first token

    @property
    def is_committed(self) -> bool:
        return self.state in _COMMITTED

    def advance(self, event: Event) -> None:
        try:
            self.state = TRANSITIONS[self.state][event]
        except KeyError:
            raise InvalidTransition(f"a request that is {self.state} cannot {event}") from None

    def start(self, backend: Backend, now_s: float) -> None:
        self.advance(Event.START)
        self.backend = backend
        if self.state is State.STARTING:
            self.started_s = now_s

    def discard(self) -> None:
        self.advance(Event.DISCARD)
        self.decoding_since_s = None

    def requeue(self) -> None:
        self.advance(Event.REQUEUE)
        self.decoding_since_s = None
        if self.state is State.WAITING:
            self.backend = self.started_s = None

    def waited_s(self, arrival_s: float, now_s: float) -> float:
        return (now_s if self.started_s is None else self.started_s) - arrival_s
