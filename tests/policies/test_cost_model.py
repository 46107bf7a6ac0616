import random

import pytest

from policies.estimates.cost_model import CostModels, Served
from policies.queue_key import QueueKey


@pytest.mark.parametrize(("phases_known", "requests"), [(True, 3), (False, 30)])
def test_both_rates_are_learned(phases_known, requests):
    rng, costs = random.Random(0), CostModels()
    for _ in range(requests):
        prompt, output = rng.randrange(20, 900), rng.randrange(5, 500)
        phases = (prompt / 200, output / 90)
        costs.learn(QueueKey("a"), Served(prompt, output, *(phases if phases_known else ())), sum(phases))
    assert costs.of(QueueKey("a")).seconds(200, 0) == pytest.approx(1, rel=0.05)
    assert costs.of(QueueKey("a")).seconds(0, 90) == pytest.approx(1, rel=0.05)


def test_queues_keep_their_own_speed():
    costs = CostModels()
    costs.learn(QueueKey("slow"), Served(0, 1000, None, 100), 100)
    costs.learn(QueueKey("fast"), Served(0, 1000, None, 1), 1)
    assert costs.of(QueueKey("slow")).seconds(0, 10) > 50 * costs.of(QueueKey("fast")).seconds(0, 10)
