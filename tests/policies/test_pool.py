"""Sleep and context hold on the paths that do not go through the usual choice of a backend."""

import pytest

from policies import events
from policies.endpoints.capacity import Capacity, Role, Sleep
from policies.endpoints.pool import Pool
from policies.estimates.cost_model import Served
from tests.policies.driving import Desk


@pytest.mark.parametrize("unfit", [{"sleep": Sleep.UNTIL_WOKEN}, {"context_tokens": {"m": 512}}], ids=str)
def test_an_unfit_worker_reads_no_prompt(unfit):
    pool, fit = Pool(), {"transfers_kv": True, "context_tokens": {"m": 32768}}
    pool.set_capacity("decoder", Capacity(1, **fit))
    pool.set_capacity("fit", Capacity(1, role=Role.PREFILL, **fit))
    pool.set_capacity("unfit", Capacity(1, role=Role.PREFILL, **fit | unfit))
    job = Desk().job("long", queue_key="m", prompt_tokens=4000)
    assert [endpoint.name for endpoint in pool.prefillers(job)] == ["fit"]


def test_a_session_that_outgrows_its_backend_is_not_handed_the_slot_that_holds_its_prompt():
    desk = Desk(capacity=Capacity(1, per_model=True, context_tokens={"m": 8192}))
    first = desk.submit("first", queue_key="m", session="agent", prompt_tokens=3000)
    large = Capacity(1, per_model=True, context_tokens={"m": 65536})
    desk.scheduler.handle(events.SetCapacity("large", large), desk.now_s)
    desk.submit("blocker", queue_key="m", prompt_tokens=20_000)
    desk.finish(first, Served(3000, 40, whole=False))
    step = desk.submit("step", queue_key="m", session="agent", prompt_tokens=9000)
    desk.submit("other", queue_key="m", prompt_tokens=10)
    assert (step.state.backends, desk.started) == ((), ["first", "blocker", "other"])
