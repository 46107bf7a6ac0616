"""Slowness that load did not cause is no reason to hold requests back."""

import random

import pytest

from tests.policies.batching.hosted import Answer, waits_s


@pytest.mark.parametrize("per_s", [2, 10])
@pytest.mark.parametrize("seed", range(5))
def test_first_tokens_that_take_their_own_time_are_not_a_queue(per_s, seed):
    rng = random.Random(seed)
    answers = [Answer(step / per_s, ttft_s=0.2 + rng.lognormvariate(0, 1)) for step in range(300)]
    waits = waits_s(answers)
    assert sum(waits) < 0.01 * sum(each.ttft_s + each.tokens * each.token_s for each in answers)


@pytest.mark.parametrize("count", [40, 1000])
def test_a_burst_of_long_prompts_with_slow_first_tokens_is_sent_at_once(count):
    waves = [Answer(5 * wave, ttft_s=3, prompt_tokens=4000) for wave in range(2) for _ in range(count)]
    assert max(waits_s(waves)) == 0


def test_a_cold_load_is_not_a_queue():
    answers = [Answer(step / 10, ttft_s=max(30 - step / 10, 0.1)) for step in range(600)]
    assert max(waits_s(answers)) == 0


def test_a_slow_model_beside_a_quick_one_is_not_a_queue():
    quick = [Answer(step / 10) for step in range(600)]
    slow = [Answer(20 + step, ttft_s=8) for step in range(40)]
    waits = waits_s([*quick, *slow])
    assert max(waits) < 1
    assert sum(waits) / len(waits) < 0.02


def test_a_server_that_becomes_slower_to_begin_is_held_back_only_for_a_moment():
    waits = waits_s([Answer(step / 10, ttft_s=0.1 if step < 200 else 3) for step in range(600)])
    assert max(waits) < 1
    assert max(waits[300:]) == 0


def test_streams_that_fall_silent_do_not_close_the_backend():
    silent = [Answer(3, token_s=30, tokens=3) for _ in range(3)]
    assert max(waits_s([Answer(0), *silent, *(Answer(8 + step) for step in range(20))])) == 0
