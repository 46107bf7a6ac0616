"""What one replica bids for."""

from dataclasses import replace

from policies import events
from policies.config import SchedulerConfig, SplitMode
from policies.distributed.leases import Account, SlotGroup
from policies.endpoints.capacity import Capacity, Load, Role
from policies.job import Phase, Quota, ServiceClass
from policies.ordering import Fifo
from policies.queue_key import DEFAULT_QUEUE, QueueKey
from tests.policies.driving import BATCH, INTERACTIVE
from tests.policies.replica import Replica

ENGINE = Capacity(100, adaptive=True, transfers_kv=True)


def pools():
    backends = {"d0": ENGINE, "d1": ENGINE, "p": replace(ENGINE, role=Role.PREFILL)}
    return Replica(backends, split_mode=SplitMode.ALWAYS)


def test_a_split_job_takes_any_decoder():
    replica = pools()
    job = replica.submit("split", prompt_tokens=4000, may_split=True, streams=True)
    assert replica.options()[0].keys() == {"d0", "d1"}
    replica.grant("d1")
    assert job.state.backends == ("d1", "p")


def test_a_job_that_waits_for_a_worker_holds_up_no_other():
    replica = pools()
    replica.submit("first", prompt_tokens=400_000, may_split=True, streams=True)
    replica.grant("d0")
    replica.submit("blocked", prompt_tokens=4000, may_split=True, service_class=INTERACTIVE)
    replica.submit("local")
    assert replica.bids()
    replica.grant("d1")
    assert replica.started == ["first", "local"]


def test_a_pinned_job_bids_for_its_own_backend_beside_the_others():
    replica = Replica({"a": Capacity(1), "b": Capacity(1)})
    replica.submit("pinned", only_on=frozenset("b"))
    replica.submit("free", 5)
    assert replica.options() == [{"b": 1}, {"a": 1, "b": 1}]
    replica.grant("a")
    replica.grant("b")
    assert replica.started == ["free", "pinned"]


def test_a_lease_on_one_models_slots_starts_no_other_model():
    replica = Replica({"gpu": Capacity(1, per_model=True, slots_by_queue={QueueKey("b"): 3})})
    replica.submit("a", queue_key="a")
    replica.submit("b", 5, queue_key="b")
    assert [bid.options for bid in replica.bids()] == [
        [(SlotGroup("gpu", QueueKey("a")), 1)],
        [(SlotGroup("gpu", QueueKey("b")), 3)],
    ]
    replica.grant("gpu", "b")
    assert replica.started == ["b"]


def test_a_bid_names_the_limit_that_the_engines_queue_has_shown():
    replica = Replica({"gpu": ENGINE})
    replica.allocator.running_elsewhere({"gpu": 30})
    for step in range(40):
        replica.scheduler.handle(events.ReportLoad("gpu", Load(8, 22)), step / 4 - 10)
    replica.submit("bulk", service_class=BATCH)
    assert replica.options() == [{"gpu": 9}]


def test_a_batch_that_replicas_fill_together_is_allowed_to_grow():
    replica = Replica({"gpu": ENGINE})
    replica.submit("ours")
    replica.grant("gpu")
    replica.allocator.running_elsewhere({"gpu": 99})
    replica.scheduler.handle(events.ReportLoad("gpu", Load(100, 0)), 0)
    assert replica.scheduler.pool.endpoints["gpu"].slots.limit(DEFAULT_QUEUE) > 100


def test_it_grows_without_metrics_on_a_replica_that_runs_nothing_there():
    replica = Replica({"gpu": ENGINE})
    replica.submit("ours")
    replica.allocator.running_elsewhere({"gpu": 200})
    for _ in range(60):
        replica.wait(1)
        (options,) = replica.options()
    assert options["gpu"] > 200


def test_a_lease_on_a_backend_that_has_left_or_under_a_new_policy_harms_nothing():
    replica = Replica({"a": Capacity(1), "b": Capacity(1)})
    job = replica.submit("job")
    replica.scheduler.handle(events.RemoveBackend("a"), 0)
    replica.grant("a")
    replica.scheduler.handle(events.SetPolicy(Fifo(SchedulerConfig())), 0)
    assert job.state.phase is Phase.WAITING and replica.options() == [{"b": 1}]
    replica.grant("b")
    assert replica.drain() == ["job"]


def test_a_tenant_that_was_full_elsewhere_still_has_its_limit_here():
    replica, quota = Replica({"gpu": Capacity(8)}), Quota(max_running=2)
    jobs = [replica.submit(str(number), quota=quota) for number in range(5)]
    replica.grant("gpu", tenant="default")
    replica.allocator.tenants_are_full(["default"])
    replica.finish(jobs[0])
    for _ in range(2):
        replica.grant("gpu", tenant="default")
    replica.go_alone()
    assert replica.started == ["0", "1", "2"]


def test_the_shared_accounts_decide_which_tenant_a_replica_bids_for():
    replica = Replica({"gpu": Capacity(1)})
    queue_key = replica.submit("early", tenant="a").queue_key
    replica.submit("late", tenant="b")
    account = Account(queue_key, ServiceClass.STANDARD, "a")

    def bidder_after(spent, level):
        replica.allocator.adopt_balance(account, spent, level)
        return replica.bids()[0].account.tenant

    assert [bidder_after(9, 5), bidder_after(9, 10), bidder_after(12, 10)] == ["b", "a", "b"]
    replica.allocator.forget_balances()
    assert replica.bids()[0].account.tenant == "a"


def test_debtors_go_by_size_and_stay_behind_a_newcomer():
    replica = Replica({"gpu": Capacity(1)})
    for tenant, seconds, spent in (("long", 9, 100), ("short", 2, 100.01), ("deep", 1, 9000)):
        queue_key = replica.submit(tenant, seconds, tenant=tenant).queue_key
        replica.allocator.adopt_balance(Account(queue_key, ServiceClass.STANDARD, tenant), spent, 0)
    assert replica.bids()[0].account.tenant == "short"
    replica.submit("new", 20, tenant="new")
    assert replica.bids()[0].account.tenant == "new"
