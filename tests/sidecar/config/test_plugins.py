import math

import pytest

from policies import Policy
from sidecar.config import ConfigError, load_settings
from tests.support.proxy import chat


class Raises(Policy):
    def key(self, job):
        raise KeyError(job)


class NoNumber(Policy):
    def key(self, job):
        return None if job.model == "2" else math.nan


class CannotRank(Policy):
    def key(self, job):
        return job.arrival_s

    def outranks(self, job, other):
        raise KeyError(job)


class CannotFinish(Policy):
    def key(self, job):
        return job.arrival_s

    def finished(self, job, output_tokens):
        raise KeyError(job)


class CannotStart(Raises):
    def __init__(self):
        pass


class ForgetsRules(Raises):
    def __init__(self, rules):
        pass


@pytest.mark.parametrize("policy", ["Raises", "NoNumber", "CannotFinish"])
async def test_a_broken_policy_costs_no_request(start, backend, caplog, policy):
    proxy = await start(policy=f"{__name__}:{policy}")
    pending, call = [proxy.post()], await backend.next_call()
    pending += [await proxy.enqueue(chat(model=model)) for model in "123"]
    for model in "123":
        call.reply()
        call = await backend.next_call()
        assert call.json["model"] == model
    call.reply()
    assert [(await each).status_code for each in pending] == [200] * 4
    assert sum("the policy failed" in message for message in caplog.messages) == 1


async def test_a_policy_that_cannot_rank_ranks_nobody_higher(start):
    proxy = await start(policy=f"{__name__}:CannotRank")
    assert proxy.scheduler.policy.outranks(None, None) is False


@pytest.mark.parametrize("policy", ["CannotStart", "ForgetsRules"])
def test_a_policy_that_cannot_start_is_a_configuration_error(policy):
    with pytest.raises(ConfigError, match=r"--policy: .* failed to start"):
        load_settings(None, {"policy": f"{__name__}:{policy}"}, {})
