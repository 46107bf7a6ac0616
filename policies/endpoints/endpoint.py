"""One backend: the jobs that it is running, what it has warm, and how fast it has been."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from policies.config import SchedulerConfig
from policies.distributed.leases import Lease, Leases, Slots, counted_tenant
from policies.endpoints.adapters import Adapters
from policies.endpoints.batching.batch import Batch
from policies.endpoints.caches import PromptCaches
from policies.endpoints.capacity import Capacity, Condition, Load
from policies.endpoints.kv_transfer import RemotePrefills, Transfers
from policies.endpoints.prefixes import PrefixIndex
from policies.endpoints.residency import Residency
from policies.estimates.cost_model import CostModels, Served
from policies.job import Job
from policies.queue_key import DEFAULT_QUEUE, QueueKey

_QUEUED_S = 0.05  # for each request in an engine's queue that is not ours


class Endpoint:
    def __init__(self, name: str, capacity: Capacity, leases: Leases) -> None:
        self.name = name
        self.leases = leases
        self.capacity = capacity
        self.running: dict[QueueKey, dict[Job, None]] = {}  # by model queue
        self.running_count = 0  # with the prompts that it is reading for others
        self.condition = Condition()
        self.remote_prefills = RemotePrefills()
        self.transfers = Transfers()
        self.last_turn = 0  # a count of the starts on all backends, as of its latest
        self.residency = Residency()
        self.caches = PromptCaches()
        self.prefixes = PrefixIndex()
        self.adapters = Adapters()
        self.costs = CostModels()
        self.batch: Batch | None = None

    def set_capacity(self, capacity: Capacity) -> None:
        if (self.capacity.healthy and not capacity.healthy) or capacity.sleep > self.capacity.sleep:
            self.prefixes.clear()  # it may come back empty
        self.capacity, self.caches.in_slots = capacity, capacity.per_model and not capacity.keeps_prompts
        self.residency.one_at_a_time = capacity.one_model_at_a_time
        self.prefixes.max_tokens, self.adapters.limit = capacity.kv_tokens, capacity.max_adapters
        self.batch = (self.batch or Batch(capacity)) if capacity.adaptive else None
        if self.batch:
            self.batch.capacity = capacity

    def slots(self, queue_key: QueueKey) -> int:
        slots = (
            self.batch.limit
            if self.batch
            else self.capacity.slots_by_queue.get(queue_key, self.capacity.slots)
        )
        leases = self.leases
        return -(-slots // leases.divisors.get(self.name, leases.divisor)) if leases.shared else slots

    def max_prompt_tokens(self, job: Job) -> float:
        """What its context leaves beside the job's answer. Infinite where the context is not known."""
        context_tokens, queue_key = self.capacity.context_tokens.get(job.queue_key.model), job.queue_key
        # What Ollama reports is the context of whichever variant it has loaded.
        if (
            not context_tokens
            or queue_key.variant
            or any(each.variant and each.model == queue_key.model for each in self.residency.loaded)
        ):
            return math.inf
        reserved = self.capacity.reserves_limit and job.length.limit < math.inf
        return context_tokens - (job.length.limit if reserved else job.length.mean) * bool(job.answers)

    def slots_open_to(self, job: Job, now_s: float) -> int:
        return self.batch.places_for(job, now_s) if self.batch else self.slots(job.queue_key)

    def slots_for(self, queue_key: QueueKey) -> Slots:
        return Slots(self.name, queue_key if self.capacity.per_model else DEFAULT_QUEUE)

    def _lease_for(self, job: Job) -> Lease:
        return Lease(self.slots_for(job.queue_key), counted_tenant(job))

    def free_slots(self, queue_key: QueueKey) -> int:
        used = len(self.running.get(queue_key, ())) if self.capacity.per_model else self.running_count
        return self.slots(queue_key) - used

    def has_room(self, job: Job, config: SchedulerConfig, now_s: float, *, receives: bool = False) -> bool:
        if self.leases.required and self._lease_for(job) not in self.leases.unused:
            return False
        admitted = self.batch is None or self.batch.admits(job, config, now_s, receives=receives)
        return admitted and self.free_slots(job.queue_key) > 0

    def queued_prefill_s(self, now_s: float) -> float:
        """What a new prompt would wait behind: ours, and whatever else its own queue has lately held."""
        prefills = self.batch.prefills if self.batch and not self.remote_prefills else self.remote_prefills
        return prefills.backlog_s(now_s) + max(self.condition.waiting - len(prefills), 0) * _QUEUED_S

    def can_read(self, now_s: float) -> bool:
        return (
            self.free_slots(DEFAULT_QUEUE) > 0
            and self.remote_prefills.backlog_s(now_s) < self.remote_prefills.window_s
        )

    def read_s(self, job: Job, now_s: float) -> float:
        """Until it would have read the prompt for another backend."""
        own_s = (job.prompt_tokens - self.cached_tokens(job)) * self.remote_prefills.s_per_token
        return (self.queued_prefill_s(now_s) + own_s) * self.condition.slowdown

    def begin_remote_prefill(self, job: Job) -> None:
        self.running_count += 1
        self.remote_prefills.add(job, self.cached_tokens(job))
        self.prefixes.use(job)

    def end_remote_prefill(self, job: Job, now_s: float, *, ok: bool) -> None:
        self.running_count -= 1
        if ok:
            self.remote_prefills.first_token(job, None, now_s, queueing=True)
        self.remote_prefills.discard(job)

    def take_over(self, job: Job, now_s: float, *, ok: bool) -> None:
        if ok:
            self.transfers.began(job, now_s)
            return
        self.transfers.discard(job)
        if self.batch:
            self.batch.reads(job, now_s)

    def first_token(self, job: Job, now_s: float) -> None:
        self.transfers.ended(job, now_s)
        if self.batch:
            self.batch.first_token(job, now_s)

    def read_load(self, load: Load | None, now_s: float) -> None:
        if load and self.transfers:  # vLLM counts a request as waiting while its KV cache is on the way
            load = replace(load, waiting=max(load.waiting - len(self.transfers), 0))
        if self.batch and not self.remote_prefills:
            self.batch.read(load, now_s)

    def cached_tokens(self, job: Job) -> int:
        """An engine that caches one prompt in each slot keeps too little for the index to be right."""
        if job.blocks and not self.caches.in_slots:
            return self.prefixes.cached_tokens(job)
        return self.caches.cached_tokens(job)

    def rivals(self, queue_key: QueueKey) -> Iterator[Job]:
        """The running jobs that hold slots which this model queue could use."""
        for other, jobs in self.running.items():
            if other == queue_key or not self.capacity.per_model:
                yield from jobs

    def arrived(self, job: Job) -> None:
        self.residency.arrived(job)
        if job.session is not None:
            self.caches.arrived(job)
        job.cached_tokens = max(job.cached_tokens, self.cached_tokens(job))

    def claim(self, job: Job, now_s: float) -> None:
        if self.leases.required:
            self.leases.unused.remove(self._lease_for(job))
        self.running.setdefault(job.queue_key, {})[job] = None
        self.running_count += 1
        job.cached_tokens = self.cached_tokens(job)
        self.residency.started(job, now_s)
        if self.caches.holds_slots(job.queue_key):
            self.caches.started(job, self.free_slots(job.queue_key))
        self.prefixes.use(job)
        self.adapters.started(job, now_s)
        if self.batch:
            self.batch.started(job, now_s)

    def learn(self, job: Job, served: Served, elapsed_s: float, learners: Iterable[CostModels]) -> None:
        """From a whole answer, before it is released."""
        loaded, cached = job in self.residency.loaders, job.cached_tokens > job.prompt_tokens / 4
        if self.batch and job.streams:
            served, cached = self.batch.own_part(job, served), False
        sharers = self.running_count if self.batch else 1
        for costs in learners:
            costs.learn(job.queue_key, served, elapsed_s, loaded=loaded, cached=cached, sharers=sharers)

    def release(self, job: Job, served: Served, elapsed_s: float, now_s: float) -> None:
        del self.running[job.queue_key][job]
        self.running_count -= 1
        if not self.running[job.queue_key]:
            del self.running[job.queue_key]
        self.residency.ended(job, now_s, queue_idle=job.queue_key not in self.running)
        self.adapters.ended(job)
        self.transfers.discard(job)
        if served.output_tokens:
            self.prefixes.use(job)
        if self.batch:
            self.batch.ended(job, served, elapsed_s, now_s)

    def observe(self, resident: frozenset[str], now_s: float) -> None:
        self.residency.observe(self.capacity.installed, resident, self.running, now_s)
        self.caches.unloaded_all_but(self.residency.loaded)
