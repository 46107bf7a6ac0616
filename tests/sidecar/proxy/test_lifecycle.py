"""The table of a request's states."""

import pytest

from sidecar.proxy.lifecycle import TRANSITIONS, Event, InvalidTransition, Lifecycle, State


def reachable_from(state, without=None):
    found, pending = set(), [state]
    while pending:
        following = {to for event, to in TRANSITIONS[pending.pop()].items() if event is not without} - found
        found |= following
        pending += following
    return found


def test_every_state_can_be_reached_and_can_settle_once():
    assert reachable_from(State.READING) == set(State) - {State.READING}
    assert {state for state in State if Event.SETTLE not in TRANSITIONS[state]} == {State.SETTLED}


def test_a_request_whose_client_has_part_of_an_answer_never_starts_afresh():
    assert reachable_from(State.ANSWERING, without=Event.DISCARD).isdisjoint({State.WAITING, State.STARTING})


def test_an_event_out_of_turn_is_a_fault_that_changes_nothing():
    lifecycle = Lifecycle()
    with pytest.raises(InvalidTransition, match="reading cannot commit"):
        lifecycle.advance(Event.COMMIT)
    assert lifecycle.state is State.READING


def test_its_wait_lasts_until_the_attempt_on_which_the_answer_began():
    lifecycle = Lifecycle()
    lifecycle.advance(Event.SUBMIT)
    lifecycle.start("failed", now_s=1)
    lifecycle.requeue()
    assert (lifecycle.backend, lifecycle.waited_s(0, now_s=2)) == (None, 2)
    lifecycle.start("first", now_s=3)
    lifecycle.advance(Event.COMMIT)
    lifecycle.requeue()
    lifecycle.start("second", now_s=9)
    assert (lifecycle.backend, lifecycle.waited_s(0, now_s=10)) == ("second", 3)
