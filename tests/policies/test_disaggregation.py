import random
from collections import Counter
from dataclasses import replace

import pytest

from policies import events
from policies.config import PauseConfig, SplitMode
from policies.endpoints.capacity import Capacity, Condition, Role
from policies.estimates.cost_model import Served
from policies.job import Interruption, Phase, Progress, SplitReason
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.simulator import simulate
from tests.policies.driving import INTERACTIVE, Desk, patient, request

ENGINE = Capacity(256, adaptive=True, transfers_kv=True)
WORKER = replace(ENGINE, role=Role.PREFILL)


class Pools(Desk):
    def __init__(self, workers=1, decoder=ENGINE, **config):
        super().__init__(capacity=decoder, **config)
        for number in range(workers):
            self.scheduler.handle(events.SetCapacity(f"p{number}", WORKER), 0)
        self.endpoints = self.scheduler.pool.endpoints

    def ask(self, prompt_tokens, **fields):
        return self.submit(
            "any", 2, **{"may_split": True, "streams": True} | fields, prompt_tokens=prompt_tokens
        )

    def streaming(self, count):
        for _ in range(count):
            job = self.ask(20, may_split=False)
            self.wait(0.0004)
            self.scheduler.handle(events.FirstToken(job), self.now_s)

    def prefilled(self, job, ok=True):
        self.send(events.Prefilled(job, ok=ok))


def test_an_idle_decoder_reads_its_own_prompt():
    assert Pools().ask(4000).state.backends == ("gpu",)


def test_beside_streams_a_long_prompt_is_split_and_a_short_one_is_not():
    pools = Pools()
    pools.streaming(20)
    long, short = pools.ask(4000), pools.ask(20)
    assert (long.state.backends, long.state.split_for) == (("gpu", "p0"), SplitReason.STALL)
    assert (short.state.backends, short.state.split_for) == (("gpu",), SplitReason.SHORT)


def test_a_busy_pool_is_waited_for_only_when_the_stall_would_miss_a_target():
    pools = Pools()
    pools.streaming(20)
    assert len(pools.ask(60_000).state.backends) == 2
    harmless, harmful = pools.ask(4000), pools.ask(400_000, service_class=INTERACTIVE)
    assert (harmless.state.backends, harmless.state.split_for) == (("gpu",), SplitReason.POOL_BUSY)
    assert harmful.state.phase is Phase.WAITING


def test_a_slow_transfer_is_learned():
    pools = Pools()
    pools.streaming(5)
    job = pools.ask(4000)
    pools.wait(0.08)
    pools.prefilled(job)
    pools.wait(3)
    pools.scheduler.handle(events.FirstToken(job), pools.now_s)
    pools.finish(second := pools.ask(4000))
    assert (job.state.split_for, second.state.split_for) == (SplitReason.STALL, SplitReason.SHORT)
    pools.wait(61)
    assert pools.endpoints["gpu"].transfers.expected_s(4000, pools.now_s) < 0.1


@pytest.mark.parametrize(
    ("config", "fields", "reason", "assignments"),
    [
        ({"split_mode": SplitMode.ALWAYS}, {}, SplitReason.ALWAYS, 2),
        ({"split_mode": SplitMode.NEVER}, {}, SplitReason.NEVER, 1),
        ({"split_mode": SplitMode.ALWAYS, "min_split_tokens": 101}, {}, SplitReason.SHORT, 1),
        ({"split_mode": SplitMode.ALWAYS}, {"may_split": False}, SplitReason.INELIGIBLE, 1),
    ],
)
def test_modes(config, fields, reason, assignments):
    job = Pools(**config).ask(100, **fields)
    assert (job.state.split_for, job.state.backends) == (reason, ("gpu", "p0")[:assignments])


def test_no_prefill_starts_before_a_decode_slot_is_free():
    pools = Pools(decoder=Capacity(1, transfers_kv=True), split_mode=SplitMode.ALWAYS)
    first, second = pools.ask(100), pools.ask(100)
    pools.prefilled(first)
    assert (second.state.phase, pools.view.is_idle("p0")) == (Phase.WAITING, True)
    pools.finish(first)
    assert second.state.backends == ("gpu", "p0")


def test_waiting_prefills_go_by_size():
    pools = Pools(split_mode=SplitMode.ALWAYS)
    holder, large, small = pools.ask(100_000), pools.ask(300_000), pools.ask(150_000)
    pools.wait(2)
    pools.prefilled(holder)
    assert (small.state.phase, large.state.phase) == (Phase.RUNNING, Phase.WAITING)


def test_long_prompts_leave_one_worker_for_short_ones():
    pools = Pools(workers=3, split_mode=SplitMode.ALWAYS)
    long = [pools.ask(100_000) for _ in range(4)]
    short = pools.ask(500)
    assert [len(job.state.backends) for job in long] == [2, 2, 0, 0]
    assert short.state.backends[1] not in (long[0].state.backends[1], long[1].state.backends[1])


def test_a_failed_prefill_keeps_its_decode_slot_and_a_second_attempt_is_not_split():
    pools = Pools(split_mode=SplitMode.ALWAYS)
    job = pools.ask(100)
    pools.prefilled(job, ok=False)
    assert (job.state.backends, job.state.split_for) == (("gpu",), SplitReason.PREFILL_FAILED)
    other = pools.ask(100)
    pools.scheduler.handle(events.Requeue(other), 0)
    assert (other.state.backends, pools.view.is_idle("p0")) == (("gpu",), True)


def test_a_failed_transfer_becomes_a_local_prefill_and_teaches_nothing():
    pools = Pools(split_mode=SplitMode.ALWAYS)
    job, endpoint = pools.ask(4000), pools.endpoints["gpu"]
    expected_s = endpoint.transfers.expected_s(4000, 0)
    pools.prefilled(job)
    pools.wait(5)
    pools.prefilled(job, ok=False)
    assert job in endpoint.batch.prefills
    pools.scheduler.handle(events.FirstToken(job), pools.now_s)
    assert endpoint.transfers.expected_s(4000, pools.now_s) == expected_s


def test_those_waiting_for_a_pool_that_fails_are_read_locally():
    pools = Pools(split_mode=SplitMode.ALWAYS)
    _, waiter = pools.ask(100_000), pools.ask(100)
    pools.scheduler.handle(events.ReportConditions({"p0": Condition(failing=True)}), 0)
    assert (waiter.state.backends, waiter.state.split_for) == (("gpu",), SplitReason.POOL_DOWN)


def test_a_worker_answers_whole_requests_when_no_decoder_is_well():
    assert Pools(decoder=replace(ENGINE, healthy=False), split_mode=SplitMode.ALWAYS).ask(
        100
    ).state.backends == ("p0",)


@pytest.mark.parametrize("condition", [Condition(speed_share=0.5), Condition(waiting=9)])
def test_telemetry_chooses_the_worker_and_can_rule_a_split_out(condition):
    pools = Pools(workers=2, split_mode=SplitMode.ALWAYS)
    pools.scheduler.handle(events.ReportConditions({"p0": condition}), 0)
    assert pools.ask(4000).state.backends[1] == "p1"
    for known, assignments in (({}, 2), ({"p0": condition}, 1)):
        pools = Pools()
        pools.streaming(1)
        pools.scheduler.handle(events.ReportConditions(known), 0)
        assert len(pools.ask(4000).state.backends) == assignments


@pytest.mark.parametrize(
    "condition",
    [Condition(speed_share=0.5), Condition(failing=True), Condition(kv_used=0.8, kv_slope_per_s=0.1)],
)
def test_a_troubled_backend_gets_less_work(condition):
    pools = Pools(workers=0)
    pools.scheduler.handle(events.SetCapacity("well", ENGINE), 0)
    pools.scheduler.handle(events.ReportConditions({"gpu": condition}), 0)
    shares = Counter(pools.ask(100, streams=False).state.backends[0] for _ in range(60))
    assert shares["gpu"] < 20


def test_splitting_spares_streams_the_stall():
    def slowest_token_s(mode):
        requests = [request(20, 8000, arrival_s=step / 10) for step in range(100)]
        rows = simulate(requests, [BatchingSpec()] * 3, patient(split_mode=mode), prefillers=2).rows
        return max((row.latency_s - row.ttft_s) / 19 for row in rows)

    assert slowest_token_s(SplitMode.ALWAYS) < 0.01 < 0.04 < slowest_token_s(SplitMode.NEVER)


def test_a_job_that_takes_a_paused_answers_slot_is_split_too():
    pools = Pools(decoder=Capacity(1, transfers_kv=True), split_mode=SplitMode.ALWAYS, pausing=PauseConfig())
    progress = Progress(20, Interruption.PAUSE)
    essay = pools.submit("essay", 60, progress=progress)
    question = pools.ask(100, service_class=INTERACTIVE)
    pools.scheduler.handle(events.Stopped(essay, Served(0, 20, whole=False)), 0)
    assert (essay.state.phase, question.state.backends) == (Phase.PAUSED, ("gpu", "p0"))


@pytest.mark.parametrize("seed", range(10))
def test_no_claim_leaks(seed):
    rng, pools, jobs = random.Random(seed), Pools(workers=2, decoder=replace(ENGINE, slots=6)), []
    for _ in range(300):
        running, event = list(pools.scheduler.pool.running()), rng.randrange(7)
        if event < 2 or not running:
            jobs.append(pools.ask(rng.choice((10, 3000, 40_000))))
        elif event == 2:
            pools.prefilled(rng.choice(running), ok=rng.random() < 0.7)
        elif event == 3:
            pools.finish(rng.choice(jobs if rng.random() < 0.3 else running))
        elif event == 4:
            pools.scheduler.handle(events.Requeue(rng.choice(running)), pools.now_s)
        elif event == 5:
            pools.scheduler.handle(events.FirstToken(rng.choice(running)), pools.now_s)
        else:
            role = rng.choice(list(Role))
            pools.scheduler.handle(
                events.SetCapacity("p1", replace(WORKER, role=role, healthy=rng.random() < 0.7)), pools.now_s
            )
        pools.wait(rng.expovariate(10))
    assert any(job.state.split_for is SplitReason.STALL for job in jobs)
    for job in jobs:
        pools.finish(job)
    assert all(
        pools.view.is_idle(name) and not endpoint.remote_prefills and not endpoint.transfers
        for name, endpoint in pools.endpoints.items()
    )
