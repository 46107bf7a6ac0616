import random

import pytest
from pytest import approx

from policies.simulation.engine_model import EngineJob, EventKind
from policies.simulation.slot_engine import EngineSpec, SlotEngine


def engine_with(**options):
    """100 prompt tokens take a second, and so do 10 decoded ones."""
    return SlotEngine(EngineSpec(**{"prefill_tokens_per_s": 100, "decode_tokens_per_s": 10} | options))


def submit(engine, now_s, *jobs):
    for job in jobs:
        engine.submit(job, now_s)
    return jobs


def drain(engine):
    events = []
    while (due_s := engine.next_event_s) is not None:
        events += engine.advance(due_s)
    return events


def test_one_slot_serves_in_order_of_arrival():
    engine = engine_with()
    long, short = submit(engine, 0, EngineJob(100, 51), EngineJob(200, 11))
    assert drain(engine) == [
        (approx(1), EventKind.PREFILLED, long),
        (approx(6), EventKind.FINISHED, long),
        (approx(8), EventKind.PREFILLED, short),
        (approx(9), EventKind.FINISHED, short),
    ]
    assert short.started_s == approx(6)


def test_tokens_can_be_read_at_any_time():
    engine = engine_with()
    (job,) = submit(engine, 0, EngineJob(100, 21))
    assert [engine.tokens_produced(job, at_s) for at_s in (0.99, 1, 1.09, 1.1, 2.05)] == [0, 1, 1, 2, 11]
    assert engine.next_token_s(job, 2.05) == approx(2.1)
    assert [engine.tokens_produced(job, at_s) for at_s in (2.99, 3, 99)] == [20, 21, 21]
    assert engine.next_token_s(job, 99) is None
    assert [event.at_s for event in drain(engine)] == approx([1, 3])


def test_a_larger_batch_makes_each_token_slower():
    engine = engine_with(slots=2, batch_slowdown=0.5)
    short, long = submit(engine, 0, EngineJob(0, 11), EngineJob(0, 21))
    drain(engine)
    assert (short.ended_s, long.ended_s) == approx((1.5, 2.5))


def test_a_prefill_stalls_decoding():
    engine = engine_with(slots=2, batch_slowdown=0)
    (running,) = submit(engine, 0, EngineJob(0, 21))
    submit(engine, 1, EngineJob(300, 1))
    assert engine.tokens_produced(running, 3.9) == 11
    assert engine.next_token_s(running, 3.9) == approx(4.1)
    drain(engine)
    assert running.ended_s == approx(5)


def test_an_embedding_is_prefill_only():
    engine = engine_with()
    (job,) = submit(engine, 0, EngineJob(250, 0))
    drain(engine)
    assert (job.ended_s, job.final_tokens) == (approx(2.5), 0)


def test_cancelling_frees_the_slot_and_keeps_the_count():
    engine = engine_with()
    running, skipped, last = submit(engine, 0, EngineJob(0, 1000), EngineJob(0, 1000), EngineJob(0, 11))
    engine.cancel(skipped, 1)
    engine.cancel(running, 2)
    engine.cancel(running, 2.5)
    finished = [event.job for event in drain(engine) if event.kind is EventKind.FINISHED]
    assert finished == [last]
    assert (running.final_tokens, running.ended_s, last.ended_s) == (21, 2, approx(3))
    assert skipped.started_s is None


def test_cancelling_does_not_cut_a_prefill_short():
    engine = engine_with()
    cancelled, waiting = submit(engine, 0, EngineJob(500, 10), EngineJob(0, 1))
    engine.cancel(cancelled, 1)
    assert {event.job for event in drain(engine)} == {waiting}
    assert waiting.started_s == approx(5)


@pytest.mark.parametrize(("slots_per_model", "ends_s"), [(True, 1), (False, 2)])
def test_models_share_slots_unless_each_has_its_own(slots_per_model, ends_s):
    engine = engine_with(slots_per_model=slots_per_model)
    _, second = submit(engine, 0, EngineJob(0, 11, "a"), EngineJob(0, 11, "b"))
    drain(engine)
    assert second.ended_s == approx(ends_s)


def test_alternating_models_pay_for_a_load_each_time():
    engine = engine_with(slots_per_model=True, max_resident_models=1, load_s=3)
    for turn, model in enumerate("abab"):
        (job,) = submit(engine, turn * 10, EngineJob(0, 11, model))
        drain(engine)
        assert job.ended_s == approx(turn * 10 + 4)
    assert (engine.loads, engine.resident_models) == (4, ["b"])


def test_a_busy_model_is_not_unloaded_and_its_jobs_go_first():
    engine = engine_with(slots_per_model=True, max_resident_models=1, load_s=3)
    jobs = submit(engine, 0, EngineJob(0, 11, "a"), EngineJob(0, 11, "b"))
    jobs += submit(engine, 3.5, EngineJob(0, 11, "a"))
    drain(engine)
    assert [job.ended_s for job in jobs] == approx([4, 9, 5])


def test_jobs_that_arrive_before_their_model_has_loaded_stay_in_one_line():
    engine = engine_with(slots_per_model=True, max_resident_models=1, load_s=3)
    jobs = submit(engine, 0, *(EngineJob(0, 11, model) for model in "aba"))
    assert engine.resident_models == []
    drain(engine)
    assert [job.ended_s for job in jobs] == approx([4, 8, 12])


def test_models_load_one_at_a_time():
    engine = engine_with(slots_per_model=True, load_s=3)
    jobs = submit(engine, 0, *(EngineJob(0, 11, model) for model in "ab"))
    drain(engine)
    assert [job.ended_s for job in jobs] == approx([4, 7])


def test_the_least_recently_used_model_is_unloaded():
    engine = engine_with(slots_per_model=True, max_resident_models=2)
    for turn, model in enumerate("abac"):
        submit(engine, turn * 10, EngineJob(0, 2, model))
    assert engine.resident_models == ["a", "c"]


@pytest.mark.parametrize(("prompt_cache", "between", "cached"), [(True, 0, 510), (True, 1, 0), (False, 0, 0)])
def test_a_conversation_finds_its_cache_unless_another_came_between(prompt_cache, between, cached):
    engine = engine_with(slots=2, prompt_cache=prompt_cache)
    submit(engine, 0, EngineJob(500, 10, conversation="agent"))
    submit(engine, 10, *[EngineJob(10, 10, conversation="chat")] * between)
    (step,) = submit(engine, 20, EngineJob(600, 10, conversation="agent"))
    drain(engine)
    assert step.cached_tokens == cached
    assert step.prefilled_s == approx(20 + (600 - cached) / 100)


def test_time_cannot_go_back():
    engine = engine_with()
    engine.advance(5)
    with pytest.raises(ValueError, match="time went back"):
        engine.submit(EngineJob(1, 1), 4)


@pytest.mark.parametrize(
    "options",
    [{"slots": 0}, {"decode_tokens_per_s": float("nan")}, {"load_s": -1}, {"max_resident_models": 1}],
)
def test_a_bad_spec_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EngineSpec(**options)


def token_by_token(spec, burst):
    """When each job ends, found the slow and obvious way."""
    now_s, waiting, left, ends_s = 0.0, list(burst), {}, {}
    while waiting or left:
        if waiting and len(left) < spec.slots:
            job = waiting.pop(0)
            now_s += job.prompt_tokens / spec.prefill_tokens_per_s
            left[job] = job.output_tokens - 1
            continue
        now_s += (1 + spec.batch_slowdown * (len(left) - 1)) / spec.decode_tokens_per_s
        ends_s |= {job: now_s for job, tokens in left.items() if tokens == 1}
        left = {job: tokens - 1 for job, tokens in left.items() if tokens > 1}
    return ends_s


@pytest.mark.parametrize("slots", [1, 3, 16])
def test_a_burst_ends_as_it_would_token_by_token(slots):
    rng = random.Random(slots)
    engine = engine_with(slots=slots)
    jobs = submit(engine, 0, *(EngineJob(rng.randint(1, 300), rng.randint(2, 40)) for _ in range(100)))
    assert len(drain(engine)) == 2 * len(jobs)
    assert {job: job.ended_s for job in jobs} == approx(token_by_token(engine.spec, jobs))


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_keeps_the_rules(seed):
    rng = random.Random(seed)
    engine = engine_with(slots=3, slots_per_model=True, max_resident_models=2, load_s=1, prompt_cache=True)
    now_s, jobs, cancelled, events, seen = 0.0, [], set(), [], {}
    for _ in range(150):
        now_s += rng.expovariate(1)
        jobs += submit(
            engine,
            now_s,
            EngineJob(rng.randint(0, 99), rng.randint(0, 60), rng.choice("abc"), rng.randint(0, 3)),
        )
        victim = rng.choice(jobs[-8:])
        if rng.random() < 0.3 and victim.ended_s is None:
            engine.cancel(victim, now_s)
            cancelled.add(victim)
        events += engine.advance(now_s)
        for job in jobs:
            tokens = engine.tokens_produced(job, now_s)
            assert seen.get(job, 0) <= tokens <= job.output_tokens
            seen[job] = tokens
        running = [job.model for job in jobs if job.started_s is not None and job.ended_s is None]
        assert len(set(running)) <= 2
        assert all(running.count(model) <= 3 for model in running)
    events += drain(engine)
    finished = [event.job for event in events if event.kind is EventKind.FINISHED]
    assert sorted(map(id, finished)) == sorted(id(job) for job in jobs if job not in cancelled)
    assert [event.at_s for event in events] == sorted(event.at_s for event in events)
