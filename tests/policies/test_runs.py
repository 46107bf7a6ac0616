"""Agents whose prompts do not all fit in a paged cache. `test_caches.py` has the engines with slots."""

import statistics
from dataclasses import replace

import pytest

from policies import events
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.job import Interruption, Progress, Quota, WaitReason
from policies.ordering import Fair, Fifo
from policies.simulation import simulator
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.simulator import simulate, simulate_direct, simulate_run_router
from policies.simulation.workload import as_run, closed_loops
from tests.policies.driving import AGENT, INTERACTIVE, STANDARD, Desk, PausingDesk, ended_s, patient, request

ENGINE = BatchingSpec(max_running=64, kv_tokens=60_000)


def agents(count=16, steps=10, tool_s=0.25, first=0, **fields):
    def agent(number):
        sizes = (4000 + 600 * step for step in range(steps))
        return as_run((request(25, tokens, **fields) for tokens in sizes), number, opening=range(3))

    return closed_loops(map(agent, range(first, first + count)), tool_s)


def hit_share(rows):
    return sum(row.cached_tokens for row in rows) / sum(row.prompt_tokens for row in rows)


def all_done_s(rows):
    return max(map(ended_s, rows))


@pytest.mark.parametrize("streams", [True, False])
def test_runs_that_overfill_the_cache_finish_nearly_as_soon_as_under_the_best_cap(streams):
    requests = agents(streams=streams)
    rows = simulate(requests, ENGINE, patient()).rows
    best_s = min(
        all_done_s(simulate_run_router(requests, ENGINE, cap, releases=False).rows) for cap in (6, 8, 10)
    )
    assert all_done_s(rows) < 1.15 * best_s
    assert all_done_s(rows) < 0.7 * all_done_s(simulate_direct(requests, ENGINE).rows)


def test_nobody_is_held_while_all_fit_with_their_shared_opening_counted_once():
    steps = [request(25, 20_000 + 100 * step) for step in range(8)]
    requests = closed_loops([as_run(steps, number, opening=range(37)) for number in range(16)], 0.25)
    rows = simulate(requests, ENGINE, patient()).rows
    assert max(row.queue_s for each, row in zip(requests, rows, strict=True) if each.follows is not None) == 0


def test_runs_whose_tools_take_longer_than_a_claim_is_worth_hold_nobody():
    rows = simulate(agents(tool_s=30), ENGINE, patient()).rows
    assert all_done_s(rows) < 1.01 * all_done_s(simulate_direct(agents(tool_s=30), ENGINE).rows)
    assert max(row.queue_s for row in rows) < 2


def test_a_held_step_waits_no_longer_than_the_bound():
    requests = agents(steps=20, count=20)
    slowest_s = max(row.latency_s for row in simulate_direct(requests, ENGINE).rows)
    rows = simulate(requests, ENGINE, patient()).rows
    assert max(row.queue_s for row in rows) > slowest_s / 2
    assert all(row.queue_s <= 3 * slowest_s + 6 * row.size_s for row in rows)


def test_a_short_request_passes_the_held_runs():
    chats = [request(25, 60, arrival_s=3 + 0.5 * number) for number in range(12)]
    ours, direct = (
        statistics.median(row.ttft_s for row in result.rows[-12:])
        for result in (
            simulate(agents() + chats, ENGINE, patient()),
            simulate_direct(agents() + chats, ENGINE),
        )
    )
    assert ours < direct / 3


@pytest.mark.parametrize("weight", [1, 3])
def test_a_tenants_many_agents_get_only_its_share(weight):
    def agent(number, tenant):
        quota = Quota(weight if tenant == "few" else 1)
        return as_run(
            (request(25, 5000 + 20 * step, tenant=tenant, quota=quota) for step in range(60)), number
        )

    clients = [agent(number, "many" if number < 40 else "few") for number in range(52)]
    rows = simulate(closed_loops(clients, 0.1), ENGINE, patient()).rows
    steps = [row.tenant for row in rows if 8 < ended_s(row) < 24]
    assert steps.count("few") / len(steps) == pytest.approx(weight / (weight + 1), abs=0.13)


def test_in_a_fleet_runs_stay_with_their_caches():
    requests = agents(count=18)
    rows = simulate(requests, [ENGINE] * 3, patient()).rows
    stays = [
        rows[each.follows].backend == row.backend
        for each, row in zip(requests, rows, strict=True)
        if each.follows
    ]
    assert statistics.fmean(stays) > 0.95
    assert hit_share(rows) > 0.8


def late_waits_s(engine, monkeypatch):
    """Headway takes the cache to be `ENGINE`'s, whatever it really is."""
    stated = simulator._capacity(ENGINE, [], True)
    monkeypatch.setattr(simulator, "_capacity", lambda *_: stated)
    clients = [as_run([request(25, 6000 + 10 * step) for step in range(30)], number) for number in range(14)]
    rows = simulate(closed_loops(clients, 0.5), engine, patient()).rows
    return max(row.queue_s for row in rows if row.arrival_s > all_done_s(rows) / 2)


def test_runs_are_held_on_an_engine_whose_cache_is_as_it_says(monkeypatch):
    assert late_waits_s(ENGINE, monkeypatch) > 3


@pytest.mark.parametrize("change", [{}, {"prefix_cache": False}], ids=["it offloads", "it keeps nothing"])
def test_holding_stops_when_the_engines_hits_show_that_it_saves_nothing(change, monkeypatch):
    assert late_waits_s(replace(ENGINE, kv_tokens=10**6, **change), monkeypatch) < 0.5


class Cache(Desk):
    """With room for two prompts, each of which takes 10 s to read."""

    def __init__(self, policy=Fair, capacity=None, **config):
        super().__init__(policy, capacity or Capacity(8, kv_tokens=25_000), **config)

    def step(self, name, **fields):
        return self.submit(name, **{"session": name, "prompt_tokens": 10_000, "seconds": 0.1, **fields})

    def answer(self, step, *, called_tool=True):
        self.finish(step, Served(step.prompt_tokens, 4, called_tool=called_tool, whole=False))

    def fill(self, tool_s=2.0, **fields):
        """Returns the running steps of two runs that have shown their pace."""
        for name in "ab":
            self.answer(self.step(name, **fields))
        self.wait(tool_s)
        steps = [self.step(name, **fields) for name in "ab"]
        self.started.clear()
        return steps


def test_a_step_is_held_for_runs_that_are_in_their_tools_and_says_so():
    desk = Cache()
    for step in desk.fill():
        desk.answer(step)
    held = desk.step("c")
    assert (desk.started, desk.view.wait_reasons_now(held)) == ([], WaitReason.CACHE_FULL)
    desk.wait(2)
    desk.step("a")
    assert desk.started == ["a"]


@pytest.mark.parametrize(("tool_s", "kept_s"), [(1, 3), (4, 12), (15, 19)])
def test_a_run_that_does_not_return_is_let_go_after_a_few_of_its_usual_gaps(tool_s, kept_s):
    desk = Cache()
    desk.answer(desk.fill(tool_s)[0])
    desk.step("c")
    desk.wait(kept_s - 0.1)
    assert desk.started == []
    desk.wait(0.2)
    assert desk.started == ["c"]


def test_a_run_that_calls_no_tool_after_all_is_let_go_at_once():
    desk = Cache()
    step, _ = desk.fill()
    desk.step("c")
    desk.answer(step, called_tool=False)
    assert desk.started == ["c"]


def test_a_step_whose_client_leaves_takes_its_claim_with_it():
    desk = Cache()
    step, _ = desk.fill()
    desk.step("c")
    desk.finish(step)
    assert desk.started == ["c"]


def test_runs_whose_prompts_change_from_the_start_claim_nothing():
    desk = Cache()
    desk.fill(unchanged_tokens=0)
    desk.step("c")
    assert desk.started == ["c"]


@pytest.mark.parametrize(
    "fields", [{"service_class": INTERACTIVE}, {"deadline_s": 500}, {"prompt_tokens": 400}]
)
def test_some_requests_are_never_held(fields):
    desk = Cache()
    desk.fill(prompt_tokens=11_800)
    desk.step("c", **fields)
    assert desk.started == ["c"]


def test_nobody_is_held_under_first_come_first_served():
    desk = Cache(Fifo)
    desk.fill()
    desk.step("c")
    assert desk.started == ["c"]


@pytest.mark.parametrize(
    ("service_class", "gives_up_s", "config", "wait_s"),
    [
        (AGENT, 1e9, {}, 6 * 10.1),
        (AGENT, 52.1, {}, 20),
        (AGENT, 1e9, {"max_warm_wait_s": 5}, 5),
        (STANDARD, 1e9, {}, 3 * (20 + 10.1)),
        (STANDARD, 52.1, {}, 20),
    ],
)
def test_a_held_request_gets_its_turn(service_class, gives_up_s, config, wait_s):
    desk = Cache(**config)
    desk.fill(service_class=AGENT)
    held = desk.step("c", service_class=service_class, gives_up_s=gives_up_s)
    desk.wait(200)
    assert held.state.started_s - held.arrival_s == pytest.approx(wait_s)


def test_of_the_held_runs_the_one_that_has_had_least_goes_first():
    desk = Cache()
    for name, seconds in (("much", 30), ("little", 1)):
        step = desk.step(name)
        desk.wait(seconds)
        desk.answer(step, called_tool=False)
    desk.wait(100)
    step, _ = desk.fill()
    desk.step("much")
    desk.wait(1)
    desk.step("little")
    desk.finish(step)
    assert desk.started[0] == "little"


def test_a_held_request_has_its_turn_though_no_work_starts_before_it():
    desk = Cache()
    desk.fill()
    desk.step("c", prompt_tokens=30_000)
    held = desk.step("d")
    desk.wait(200)
    assert held.state.started_s - held.arrival_s == pytest.approx(2 * 30.1 / 8 + 6 * 10.1)


def test_a_step_that_fails_as_it_starts_leaves_no_claim_behind():
    desk = Cache()
    step, other = desk.fill()
    desk.finish(other)
    desk.answer(step)
    desk.finish(desk.step("a"))
    assert not desk.view.is_expected_back(step.state.run, desk.now_s)


def test_a_retry_does_not_teach_that_tools_are_slow():
    desk = Cache()
    desk.answer(desk.fill()[0])
    desk.wait(2)
    first_try = desk.step("a")
    desk.wait(60)
    desk.finish(first_try)
    retry = replace(desk.job("a", session="a", prompt_tokens=10_000), arrival_s=first_try.arrival_s)
    desk.send(events.Submit(retry))
    assert retry.state.run.tool_gaps.typical_s == pytest.approx(2)


def test_hits_in_images_are_not_taken_for_offloading():
    desk = Cache()
    for _ in range(4):
        step = desk.step("a", blocks=range(30), block_tokens=128)
        desk.wait(1)
        desk.finish(step, Served(10_000, 4, cached_tokens=9900 if step.state.repeated_tokens else 0))
    assert desk.view.backend("gpu").cache_saving_share == 1


def test_a_step_keeps_its_claim_while_its_backend_is_busy_and_the_others_are_full():
    desk = Cache()
    desk.send(events.SetCapacity("home", Capacity(1, kv_tokens=25_000)))
    desk.fill(only_on=frozenset({"gpu"}))
    at_home = {"only_on": frozenset({"home"})}
    for _ in range(2):
        desk.answer(desk.step("c", **at_home))
        desk.wait(1)
    chat = desk.submit("chat", **at_home)
    step = desk.step("c")
    assert step.state.backend is None
    assert desk.view.is_expected_back(step.state.run, desk.now_s)
    desk.finish(chat)
    assert step.state.backend == "home"


def test_a_request_held_on_one_backend_wakes_though_the_other_is_busy_with_another_model():
    ollama = Capacity(1, per_model=True, one_model_at_a_time=True, installed=frozenset("mn"))
    desk = Cache(capacity=ollama)
    desk.send(events.SetCapacity("other", ollama))
    desk.observe("m")
    desk.send(events.ReportResident("other", frozenset("n")))
    desk.submit("long", queue_key="n")
    for _ in range(2):
        desk.wait(1)
        desk.answer(desk.step("a", queue_key="m"))
    held = desk.step("c", queue_key="m")
    desk.wait(10)
    assert (held.state.backend, held.state.started_s) == ("gpu", held.arrival_s + 3)


def test_nobody_waits_for_a_prompt_that_has_lost_its_slot():
    desk = Cache(capacity=Capacity(1, per_model=True))
    for _ in range(2):
        desk.wait(1)
        desk.answer(desk.step("a"))
    desk.finish(desk.submit("chat", service_class=INTERACTIVE))
    assert desk.submit("script").state.backend == "gpu"


def test_a_slot_that_a_paused_answer_left_to_a_run_goes_to_that_run():
    class Slot(Cache, PausingDesk):
        pass

    desk = Slot(capacity=Capacity(1, per_model=True))
    desk.answer(desk.step("a"))
    long = desk.submit("long", 500, streams=True, progress=Progress(40, Interruption.PAUSE))
    desk.wait(2)
    step = desk.step("a")
    desk.wait(1)
    desk.stop()
    desk.answer(step)
    desk.submit("later", 500)
    desk.wait(1)
    assert long.state.backend is None
    assert desk.step("a").state.backend == "gpu"


def test_on_an_engine_whose_cache_is_unknown_a_step_is_sized_by_what_it_adds():
    desk = Desk()
    desk.finish(desk.submit("a", session="a", prompt_tokens=10_000), Served(10_000, 4, whole=False))
    assert desk.submit("a", session="a", prompt_tokens=11_004).size_s == pytest.approx(1 + 1)


def test_a_run_keeps_its_totals():
    desk = Cache()
    first, _ = desk.fill()
    step = desk.step("c")
    desk.wait(3)
    desk.finish(first)
    desk.wait(2)
    desk.finish(step, Served(12_000, 4, cached_tokens=3000))
    run = step.state.run
    assert (run.steps, run.waited_s, run.served_s, run.cached_tokens / run.prompt_tokens) == (1, 3, 2, 0.25)


def test_a_policy_hears_once_of_each_request_that_ends():
    ended = []

    class Counting(Fair):
        def finished(self, job, output_tokens):
            ended.append((job.id, output_tokens))

    desk = Desk(Counting)
    running, waiting = desk.submit("running"), desk.submit("waiting")
    for _ in range(2):
        desk.send(events.Finish(waiting))
        desk.finish(running, Served(5, 7))
    assert ended == [("waiting", 0), ("running", 7)]
