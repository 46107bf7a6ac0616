"""Before an engine that preempts by itself, an urgent request does not wait for a lower class's slot."""

import pytest

from policies.config import PauseConfig
from policies.endpoints.capacity import Capacity
from policies.ordering import Fifo
from tests.policies.driving import BATCH, INTERACTIVE, STANDARD, Desk


def full_of(*classes, preempts=True, **options):
    options.setdefault("pausing", PauseConfig())
    desk = Desk(capacity=Capacity(len(classes), preempts_by_class=preempts), **options)
    for place, service_class in enumerate(classes):
        desk.submit(f"holder-{place}", 600, service_class=service_class)
    desk.started.clear()
    return desk


def test_one_request_passes_the_limit_for_each_holder_of_a_lower_class():
    desk = full_of(BATCH, STANDARD, INTERACTIVE)
    first, _, _ = (desk.submit(name, service_class=INTERACTIVE) for name in "abc")
    assert desk.started == ["a", "b"]
    desk.finish(first)
    assert desk.started == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("holder", "options"),
    [(INTERACTIVE, {}), (BATCH, {"preempts": False}), (BATCH, {"pausing": None}), (BATCH, {"policy": Fifo})],
)
def test_otherwise_it_waits(holder, options):
    desk = full_of(holder, **options)
    desk.submit("urgent", service_class=INTERACTIVE)
    assert desk.started == []


def test_an_answer_is_displaced_no_more_often_than_it_could_be_paused():
    desk = full_of(BATCH, pausing=PauseConfig(max_pauses=2))
    for name in "abc":
        desk.finish(desk.submit(name, service_class=INTERACTIVE))
    assert desk.started == ["a", "b"]
