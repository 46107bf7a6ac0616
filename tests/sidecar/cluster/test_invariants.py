"""The conformance suite and the invariant fuzzer, over the real script on a real Redis."""

import itertools
from collections import Counter
from importlib import resources

import orjson
import pytest

from policies.ordering import POLICIES, Fair
from policies.simulation.conformance import examine
from policies.simulation.grantor import RETRY_S
from policies.simulation.invariant_fuzzer import InvariantFuzzer, Violation
from sidecar.cluster import names
from sidecar.cluster.exchange import Exchange, Timings

SCRIPT = resources.files("sidecar.cluster").joinpath("exchange.lua").read_text()


class RedisGrantor:
    """Does what each replica's coordinator would, but in turn and on the fuzzer's clock."""

    prefixes = (f"fuzz{number}:" for number in itertools.count())

    def __init__(self, client, script):
        self.prefix, self.script = next(self.prefixes), client.register_script(script)
        self.exchanges = {}
        self.channels = client.pubsub()
        self.channels.psubscribe(f"{self.prefix}*")
        self.channels.get_message(timeout=5)

    def join(self, allocator, send):
        name = str(len(self.exchanges))
        timings = Timings(lease_s=600, mute_s=RETRY_S / 2)
        self.exchanges[name] = Exchange(allocator, send, lambda group: names.digest(repr(group)), timings)
        self.exchanges[name].must_call = True
        self.call(name, 0.0)

    def settle(self, now_s):
        for _ in range(200):
            if not sum(self.call(name, now_s) for name in self.exchanges):
                return
        raise Violation("the replicas call Redis without end")

    def call(self, name, now_s):
        if (message := self.exchanges[name].message(now_s, renewal=False)) is None:
            return False
        reply = self.script([f"{self.prefix}replicas"], [self.prefix, orjson.dumps(message | {"id": name})])
        self.exchanges[name].apply(orjson.loads(reply) | {"now_s": now_s}, now_s)
        self.channels.ping()  # its answer follows all that the script published
        while (heard := self.channels.get_message(timeout=5))["type"] != "pong":
            for other, exchange in self.exchanges.items():
                if heard["channel"].decode().endswith(f"wake:{other}"):
                    exchange.must_call = True
                elif heard["data"] and other != name:
                    exchange.hear(orjson.loads(heard["data"]) | {"at_s": now_s}, now_s)
        return True


@pytest.fixture
def new_grantor(redis):
    with redis.client() as client:
        yield lambda script=SCRIPT: RedisGrantor(client, script)


@pytest.mark.parametrize("policy", POLICIES.values())
def test_every_built_in_policy_conforms(new_grantor, policy):
    assert set(examine(policy, seeds=1, new_grantor=new_grantor).values()) == {None}


@pytest.mark.parametrize("swaps_models", [False, True])
def test_promises_hold_while_policies_change(new_grantor, swaps_models):
    endings = Counter()
    for seed in range(1, 4):
        fuzzer = InvariantFuzzer([*POLICIES.values()], seed, swaps_models=swaps_models, grantor=new_grantor())
        fuzzer.run(400)
        endings += fuzzer.endings
    assert endings["completed"] > 200


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("< tonumber(limit) and", "<= tonumber(limit) and", "more than its slots"),
        (">= bid.max_running", "> bid.max_running", "tenant ran more than its limit"),
        ('redis.call("PUBLISH", prefix .. "wake:" .. id, "")', "", "idle while eligible"),
    ],
)
def test_a_broken_script_is_caught(new_grantor, right, wrong, complaint):
    assert right in SCRIPT
    faults = examine(Fair, new_grantor=lambda: new_grantor(SCRIPT.replace(right, wrong)))
    assert complaint in faults["random traffic"]
