"""The one owner of phases and claims. The proxy and the simulator drive the same object.

Each public method that changes anything is an event: it takes the time, and returns the decisions that
follow. After any of them, `wake_at_s` says when to call `tick` if nothing else happens first.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

from policies.admission.quotas import TenantLimits
from policies.decisions import Decision, Refuse, Start
from policies.endpoints.batching.batch import LOOK_AGAIN_S
from policies.endpoints.capacity import Capacity, Condition, Load
from policies.endpoints.endpoint import Endpoint
from policies.endpoints.pool import Pool
from policies.endpoints.residency import PickContext
from policies.estimates import wait_estimator
from policies.estimates.cost_model import CostModels, Served
from policies.job import Interruption, Job, Phase, Reason, SplitReason, WaitReason
from policies.ordering import Policy
from policies.preemption.pauses import Pauses
from policies.preemption.victims import Waiter
from policies.queue_key import QueueKey
from policies.queueing.queues import Queues
from policies.routing.picker import Pick, pick
from policies.routing.prefill_decode import PrefillDecodeRouter
from policies.routing.router import Route, Router

_NOTHING = Served(0, 0, whole=False)
_UNKNOWN = Condition()


class Scheduler:
    _may_pause = True

    def __init__(self, policy: Policy) -> None:
        self.pool = Pool()
        self.costs = CostModels()
        self.tenants = TenantLimits()
        self._adopt(policy)
        self.running_count = 0
        self._starts = itertools.count(1)
        self._pauses = Pauses(self.pool, self.costs)
        self._arrivals = itertools.count()
        self._held_until_s = math.inf  # a free slot is being kept warm

    # Questions

    @property
    def wake_at_s(self) -> float:
        if not (self._model_queues or self._pauses.paused):
            return math.inf
        return min(self._admission.next_expiry_s, self._held_until_s, self._pauses.look_at_s)

    @property
    def waiting_count(self) -> int:
        return len(self._admission.waiting)

    @property
    def paused_count(self) -> int:
        return len(self._pauses.paused)

    def waiting_and_paused(self) -> tuple[list[Job], list[Job]]:
        """In no order, which is far cheaper than `waiting`."""
        return list(self._admission.waiting), list(self._pauses.paused)

    def has_waiters(self, queue_key: QueueKey) -> bool:
        return queue_key in self._model_queues

    def is_idle(self, backend: str) -> bool:
        """Nothing runs on it, and no paused job waits to."""
        endpoint = self.pool.endpoints[backend]
        return not endpoint.running_count and all(
            each.endpoint is not endpoint for each in self._pauses.paused.values()
        )

    def is_stopping(self, job: Job) -> bool:
        """The driver has yet to answer a Stop."""
        return self._pauses.is_stopping(job)

    def still_wants_stopped(self, job: Job) -> bool:
        """A Stop takes a while to carry out, and the reason for it may be gone by then."""
        return self.preempts and self._pauses.is_awaited(job)

    def refusal(self, job: Job, now_s: float) -> Refuse | None:
        """Whether `submit` would turn away a job that has to wait. Needs only the request's headers."""
        refusal = self._admission.over_rate(job, now_s) or self._admission.no_room(job)
        return refusal if refusal and refusal.job is job else None

    def waiting_count_of(self, tenant: str) -> int:
        return self._admission.count_of(tenant)

    def wait_reasons_now(self, job: Job) -> WaitReason:
        """What a waiting job's tenant has against it. `job.wait_reasons` has what it has met so far."""
        if job.tenant in self.tenants.at_limit:
            return WaitReason.TENANT_LIMIT
        return WaitReason.TENANT_DEBT if self._model_queues[job.queue_key].is_in_debt(job) else WaitReason(0)

    def waiting(self, now_s: float, limit: int | None = None) -> Iterator[tuple[Job, int, float]]:
        """Each waiting job, its position in its queue from 1, and its expected wait. A paused one is at 0.

        The model queues share a `limit`, and the cost then does not grow with the queue. Events may come
        between two items, and then some may be missed, or be waiting no longer.
        """
        for job, paused in list(self._pauses.paused.items()):
            ends_s = (
                wait_estimator.remaining_s(each, self.costs, now_s)
                for each in paused.endpoint.rivals(job.queue_key)
            )
            yield job, 0, min(ends_s, default=0.0)
        yield from self._queues.ranked(now_s, limit)

    # Events

    def start_at_once(self, job: Job, now_s: float) -> list[Decision]:
        """As `submit`, but only for a job whose size decides nothing. Else it does nothing."""
        if len(self.pool.endpoints) > 1 or self._admission.over_rate(job, now_s):
            return []
        if (choice := self._uncontended(job, now_s)) is None:
            return []
        self._admit(job, now_s)
        return [self._start(choice, now_s)]

    def submit(self, job: Job, now_s: float) -> list[Decision]:
        if refusal := self._admission.over_rate(job, now_s):
            job.phase = Phase.DONE
            return [refusal]
        self._admit(job, now_s)
        if choice := self._uncontended(job, now_s):
            return [self._start(choice, now_s)]

        no_room = self._admission.no_room(job)
        if job.tenant in self.tenants.at_limit:
            job.wait_reasons |= WaitReason.TENANT_LIMIT
        self._queues.add(job, now_s)
        decisions = self._dispatch(now_s)
        if job.phase is not Phase.WAITING:
            return decisions
        refusal = (
            self._admission.hopeless(job, self._model_queues[job.queue_key].before(job), now_s) or no_room
        )
        if refusal and refusal.job.phase is Phase.WAITING:  # a flooder's job may just have started
            decisions += self._refuse(refusal, now_s)
        return decisions

    def resize(self, job: Job) -> None:
        """For a job that started before its forecast was made."""
        job.size_s = self.costs.of(job.queue_key).cost_s(
            job.prompt_tokens - job.cached_tokens, job.expected_tokens
        )

    def promote(self, job: Job, now_s: float) -> list[Decision]:
        """A waiting job goes before all that are not promoted. Its tenant's limit on running jobs holds."""
        self._queues.promote(job)
        return self._dispatch(now_s)

    def requeue(self, job: Job, now_s: float) -> list[Decision]:
        """Takes back a start. The job keeps its place."""
        self._release_slot(job, _NOTHING, now_s)
        self._release_tenant(job)
        self._queues.add(job, now_s)
        return self._dispatch(now_s)

    def stopped(self, job: Job, now_s: float, served: Served) -> list[Decision]:
        """The driver has carried out a Stop. `job.progress` must still count the attempt's tokens."""
        if self._pauses.asked_of(job).how is Interruption.RESTART:
            job.restarted = True
            return self.requeue(job, now_s)
        endpoint = self.pool.endpoints[job.assignments[0]]
        self._learn_resume(job, served)
        self._pauses.pause(job, endpoint, now_s)
        job.phase = Phase.PAUSED
        self._release_slot(job, _NOTHING, now_s)
        return self._dispatch(now_s)

    def keep_running(self, job: Job, now_s: float) -> list[Decision]:
        """The driver could not carry out a Stop."""
        self._pauses.keep_running(job, now_s)
        return self._dispatch(now_s)

    def finish(self, job: Job, now_s: float, served: Served = _NOTHING) -> list[Decision]:
        """Ends a job in any phase. Ending it again does nothing."""
        if job.phase in (Phase.NEW, Phase.DONE):
            return []
        self._end(job, served, now_s)
        return self._dispatch(now_s)

    def set_capacity(self, backend: str, capacity: Capacity, now_s: float) -> list[Decision]:
        self.pool.set_capacity(backend, capacity)
        return self._dispatch(now_s)

    def remove_backend(self, backend: str, now_s: float) -> list[Decision]:
        """Drain it first, until it `is_idle`."""
        self.pool.remove(backend)
        return self._dispatch(now_s)

    def report_load(self, backend: str, load: Load | None, now_s: float) -> list[Decision]:
        """None says that the engine's metrics cannot be trusted now, so latency must do instead."""
        self.pool.endpoints[backend].read_load(load, now_s)
        return self._dispatch(now_s)

    def first_token(self, job: Job, now_s: float) -> list[Decision]:
        """The running attempt of a job that `streams` is past its prefill."""
        if not job.assignments:
            return []
        (endpoint := self.pool.endpoints[job.assignments[0]]).first_token(job, now_s)
        return self._dispatch(now_s) if endpoint.batch else []

    def prefilled(self, job: Job, now_s: float, *, ok: bool) -> list[Decision]:
        """A split job's prefill leg is over, or its transfer has failed since.

        After a failure, the backend that answers reads the prompt too.
        """
        if not job.assignments or (ok and len(job.assignments) == 1):
            return []
        self._release_prefill_worker(job, now_s, ok=ok)
        self.pool.endpoints[job.assignments[0]].take_over(job, now_s, ok=ok)
        if not ok:
            job.split_for = SplitReason.PREFILL_FAILED
        return self._dispatch(now_s)

    def report_conditions(self, conditions: Mapping[str, Condition], now_s: float) -> list[Decision]:
        """A backend that is left out has nothing known against it."""
        for name, endpoint in self.pool.endpoints.items():
            endpoint.condition = conditions.get(name, _UNKNOWN)
        return self._dispatch(now_s)

    def observe(self, backend: str, resident: frozenset[str], now_s: float) -> list[Decision]:
        """The backend has these models in memory. The driver must look often while one is loading."""
        self.pool.endpoints[backend].observe(resident, now_s)
        return self._dispatch(now_s)

    def set_policy(self, policy: Policy, now_s: float) -> list[Decision]:
        """Orders the queue afresh. Nobody is dropped, even if the queue is now over its limit."""
        # Keys come first, so that a policy which raises changes nothing.
        keys = {job: -math.inf if job.promoted else policy.key(job) for job in self._admission.waiting}
        self._adopt(policy)
        for job, key in keys.items():
            job.order, job.late = (key, job.order[1]), False
            self._queues.add(job, now_s)
        return self._dispatch(now_s)

    def tick(self, now_s: float) -> list[Decision]:
        decisions: list[Decision] = []
        while refusal := self._admission.expired(now_s):
            self._end(refusal.job, _NOTHING, now_s)
            decisions.append(refusal)
        return decisions + self._dispatch(now_s)

    def _adopt(self, policy: Policy) -> None:
        self.policy = policy
        self.preempts = self._may_pause and policy.config.pausing is not None and policy.uses_size
        self._router = Router(self.pool, self.costs, policy)
        self._pd_router = PrefillDecodeRouter(self._router, self.pool, self.costs, policy)
        self._queues = Queues(policy, self.tenants, self.pool, self.costs)
        self._model_queues, self._admission = self._queues.model_queues, self._queues.admission

    # Choosing

    def _uncontended(self, job: Job, now_s: float) -> Pick | None:
        if self._model_queues or job.tenant in self.tenants.at_limit:
            return None
        endpoints = (route := self._pd_router.route(job, {}, now_s)).endpoints
        if (
            endpoints
            and endpoints[0].residency.is_ready(job.queue_key)
            and not endpoints[0].caches.holds_slots(job.queue_key)
        ):
            return Pick(job, endpoints[0], route)
        return None

    def _dispatch(self, now_s: float) -> list[Decision]:
        decisions: list[Decision] = []
        self._held_until_s = self._pauses.look_at_s = math.inf
        if not (self._model_queues or self._pauses.paused):
            return decisions
        self._queues.demote_late(now_s)
        while choice := self._choose(now_s):
            if choice.job.phase is Phase.WAITING:
                self._queues.remove(choice.job)
            decisions.append(self._start(choice, now_s))
        if self.preempts and (self._model_queues or self._pauses.paused):
            waiters = [
                Waiter(job, len(self._model_queues[name]) - 1, self._pauses.owed_s(name))
                for name, job in self._queues.firsts().items()
            ]
            decisions += self._pauses.stops(waiters, self.policy, now_s)
        return decisions

    def _choose(self, now_s: float) -> Pick | None:
        if self._pauses.paused and (resumed := self._pauses.next_on_free_slot(self._queues.first, now_s)):
            return self._with_split_decided(*resumed, now_s)
        if not self._model_queues:
            return None
        look_at_s, choice = self._queues.recall(self._pd_router, now_s), None
        while choice is None:
            context = PickContext(self.policy, self.costs, self._model_queues, self._queues.firsts(), now_s)
            choice = pick(context, self._queues, self._pd_router, self.tenants.at_limit)
            if choice is None:
                look_at_s = min(look_at_s, now_s + LOOK_AGAIN_S)
        if isinstance(choice, Pick):
            return choice
        self._held_until_s = min(choice, look_at_s)
        return None

    def _with_split_decided(self, job: Job, endpoint: Endpoint, now_s: float) -> Pick:
        """For a slot that a pause has freed. It is too dear to leave idle while the prefill pool is busy."""
        if job.phase is Phase.PAUSED or not self.pool.has_prefill_pool:
            return Pick(job, endpoint)
        route = self._pd_router.route(job, {}, now_s)
        if route.endpoints:
            return Pick(job, route.endpoints[0], route)
        return Pick(job, endpoint, Route([endpoint], split_for=SplitReason.POOL_BUSY))

    # Changing phase

    def _admit(self, job: Job, now_s: float) -> None:
        for each in self.pool.serving(job.queue_key):
            each.arrived(job)
        self.resize(job)
        job.order = self.policy.key(job), next(self._arrivals)
        self.tenants.admit(job, now_s)

    def _start(self, choice: Pick, now_s: float) -> Start:
        job, endpoint, route = choice
        if job.phase is Phase.PAUSED:  # it has kept its place in its tenant's limit
            self._pauses.unpause(job, now_s)
            job.placed_for = Reason.RESUMED
        else:
            self.tenants.claim(job)
            job.placed_for = self._router.reason(job, endpoint)
            job.placed_on = endpoint.name, job.placed_for
        endpoint.last_turn = next(self._starts)
        job.phase, job.started_s, job.assignments, job.charged_s = Phase.RUNNING, now_s, (endpoint.name,), 0.0
        if route:
            job.split_for = job.split_for or route.split_for  # a later attempt is never split
            if prefill_worker := route.prefill_worker:
                job.assignments, prefill_worker.last_turn = (
                    (endpoint.name, prefill_worker.name),
                    endpoint.last_turn,
                )
                prefill_worker.begin_remote_prefill(job)
        endpoint.claim(job, now_s)
        self.running_count += 1
        job.loaded_model |= job in endpoint.residency.loaders
        if model_queue := self._model_queues.get(job.queue_key):
            model_queue.passed_over_since_s, job.charged_s = now_s, job.size_s
            model_queue.note_passed_by(job)
            model_queue.started(job, self.costs.of(job.queue_key).typical_s)
        return Start(job)

    def _release_slot(self, job: Job, served: Served, now_s: float) -> None:
        assert job.started_s is not None
        elapsed_s = now_s - job.started_s
        endpoint, cost = self.pool.endpoints[job.assignments[0]], self.costs.of(job.queue_key)
        if len(job.assignments) > 1:
            self._release_prefill_worker(job, now_s, ok=False)
        if served.whole and job.served_s == 0:
            # Only a choice between backends needs each one's own speed.
            learners = (self.costs, endpoint.costs) if len(self.pool.endpoints) > 1 else (self.costs,)
            endpoint.learn(job, served, elapsed_s, learners)
        if served.output_tokens and job.session is not None:
            endpoint.caches.ended(job, served, self.costs.of(job.queue_key), now_s)
        endpoint.release(job, served, elapsed_s, now_s)
        self.running_count -= 1
        uncached_tokens = max(served.prompt_tokens - job.cached_tokens, 0)
        used_s = (
            cost.cost_s(uncached_tokens, self._charged_output(job, served, now_s))
            if endpoint.batch
            else elapsed_s
        )
        job.assignments, job.served_s = (), job.served_s + elapsed_s
        self._pauses.attempt_ended(job)
        self._correct_charge(job, used_s)

    def _charged_output(self, job: Job, served: Served, now_s: float) -> float:
        """What nobody could count is charged as the tokens that the backend writes in that time."""
        least, most = served.uncounted_tokens
        if least < most and job.started_s is not None:
            timed = self.costs.of(job.queue_key).output_tokens_in(now_s - job.started_s, served.prompt_tokens)
            least = min(max(timed, least), most)
        return served.output_tokens + least

    def _correct_charge(self, job: Job, used_s: float) -> None:
        if model_queue := self._model_queues.get(job.queue_key):
            model_queue.corrected(job, used_s - job.charged_s, self.costs.of(job.queue_key).typical_s)

    def _release_prefill_worker(self, job: Job, now_s: float, *, ok: bool) -> None:
        for name in job.assignments[1:]:
            self.pool.endpoints[name].end_remote_prefill(job, now_s, ok=ok)
        job.assignments = job.assignments[:1]

    def _release_tenant(self, job: Job) -> None:
        if self.tenants.release(job):
            for model_queue in self._model_queues.values():
                model_queue.reopen(job.tenant)

    def _learn_resume(self, job: Job, served: Served) -> None:
        if job.pauses and served.prefill_s is not None:
            self.costs.of(job.queue_key).learn_resume(job.resumed_tokens, served.prefill_s)

    def _refuse(self, refusal: Refuse, now_s: float) -> list[Decision]:
        """Others may have been held back for the sake of the refused job's model."""
        return [refusal, *self.finish(refusal.job, now_s)]

    def _end(self, job: Job, served: Served, now_s: float) -> None:
        if job.phase is Phase.WAITING:
            self._queues.remove(job)
        elif job.phase is Phase.PAUSED:
            self._pauses.unpause(job, now_s)
            self._release_tenant(job)
        else:
            self._learn_resume(job, served)
            self._release_slot(job, served, now_s)
            self._release_tenant(job)
        job.phase, job.progress = Phase.DONE, None
        self.tenants.settle(job, served.prompt_tokens + self._charged_output(job, served, now_s), now_s)
