import pytest

from policies.job import Quota
from policies.ordering import Aging
from policies.queueing.fairness import ALLOWANCE_REQUESTS, Ledger
from policies.simulation.simulator import simulate
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import exactly
from tests.policies.driving import Desk, patient, request, shares, started_s


@pytest.mark.parametrize(
    "odd",
    [request(100), request(1000), request(1000, length=exactly(5))],
    ids=["alike", "ten times the size", "looks short"],
)
@pytest.mark.slow
def test_backlogged_tenants_get_their_weights(odd):
    requests = [
        *[odd] * (100_000 // odd.output_tokens),
        *[request(tenant="double", quota=Quota(weight=2))] * 1500,
        *[request(tenant="single")] * 1000,
    ]
    got = shares(simulate(requests, EngineSpec(), patient()).rows, "tenant", until_s=4000)
    assert got == pytest.approx({"default": 0.25, "double": 0.5, "single": 0.25}, rel=0.05)


@pytest.mark.parametrize("idle_s", [400, 1600])
def test_an_idle_tenant_banks_only_the_allowance(idle_s):
    requests = [
        request(tenant="idle"),
        *[request()] * 1000,
        *[request(tenant="idle", arrival_s=idle_s)] * 100,
    ]
    rows = simulate(requests, EngineSpec(), patient()).rows
    turns = "".join(row.tenant[0] for row in sorted(rows, key=started_s) if started_s(row) > idle_s)
    assert ALLOWANCE_REQUESTS - 1 <= max(map(len, turns.split("d"))) <= ALLOWANCE_REQUESTS + 1


def test_all_get_the_same_allowance_while_the_typical_request_drifts():
    ledger = Ledger()
    ledger.charge("early", 1, typical_s=1)
    ledger.charge("late", 1, typical_s=100)
    assert ledger.spent("early") == ledger.spent("late")


def test_one_huge_first_request_does_not_set_everyones_allowance():
    requests = [request(20_000, tenant="first"), *[request()] * 1000, *[request(tenant="second")] * 1000]
    got = shares(simulate(requests, EngineSpec(), patient()).rows, "tenant", until_s=1400)
    assert got["second"] == pytest.approx(got["default"], rel=0.05)


def test_tenants_in_credit_go_by_size():
    desk = Desk()
    for seconds in (9, 4, 3, 2, 1):
        desk.submit(str(seconds), seconds, tenant="odd" if seconds % 2 else "even")
    assert desk.drain() == ["9", "1", "2", "3", "4"]


def test_with_one_tenant_fair_is_aging():
    requests = [request(20 + 37 * number % 400, arrival_s=2.0 * number) for number in range(300)]
    assert simulate(requests, EngineSpec(), patient()) == simulate(requests, EngineSpec(), patient(Aging))
