from policies import events
from policies.endpoints.capacity import Capacity, Load
from policies.estimates.cost_model import Served
from tests.policies.driving import Desk


def test_answers_may_take_less_than_one_tick_of_the_clock():
    desk = Desk(capacity=Capacity(8, adaptive=True, kv_tokens=10_000))
    jobs = [desk.submit(str(number), prompt_tokens=10) for number in range(3)]
    desk.finish(jobs[0], Served(10, 5))
    desk.scheduler.handle(events.ReportLoad("gpu", Load(2, 0, 0.1)), 0)
    assert desk.submit("next").state.backends == ("gpu",)
