"""One batching engine's running requests, and whether it can take another.

It can unless one of four things is used up: places in the batch, KV memory, the prefill window, or the time
between tokens that its running classes are promised. An idle engine takes anything.
"""

import itertools
import math
from collections import Counter
from dataclasses import replace

from policies.config import SchedulerConfig
from policies.endpoints.batching.concurrency_limit import ConcurrencyLimit
from policies.endpoints.batching.inter_token_latency import InterTokenLatency, Stalls
from policies.endpoints.batching.latency_limit import LatencyLimit
from policies.endpoints.batching.memory import Memory, footprint_tokens, growth_tokens
from policies.endpoints.batching.prefills import Prefills
from policies.endpoints.capacity import Capacity, Load
from policies.estimates.cost_model import Served
from policies.job import Job, ServiceClass

LOOK_AGAIN_S = 0.05  # the backlog and the inter-token latency change with no event
_READING_INTERVAL_S, _TRUSTED_S = 0.25, 3.0
_HEADROOM, _HEADROOM_IN_USE, _IN_USE_S = 0.04, 0.1, 300.0  # for `interactive`, before and after one is seen
_FEWEST_PLACES_FOR_HEADROOM = 8  # with fewer, one idle place costs too much of the throughput
_ITL_MARGIN = 0.85  # the share of the streams' inter-token target at which admission stops
_ANSWER_DECAY = 0.9  # for each job


class Batch:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.prefills = Prefills()
        self.memory = Memory()
        self.itl = InterTokenLatency()
        self.recent_stalls = Stalls()
        self.short_answer_tokens = 0.0  # the typical forecast's p10
        self.elsewhere = 0  # other replicas' jobs on it, as last heard
        self._concurrency_limit = ConcurrencyLimit(capacity.slots, capacity.known_limit)
        self._latency_limit = LatencyLimit()
        self._jobs: dict[Job, None] = {}  # oldest first
        self._decoding: dict[Job, None] = {}  # streams only
        self._classes: Counter[ServiceClass] = Counter()  # of those
        self._receiving: set[Job] = set()  # another backend reads their prompts, and they have no token yet
        self._scraped_s = self._read_s = self._interactive_s = -math.inf
        self._has_metrics = self._queueing = False
        self._set_limit()

    @property
    def known_limit(self) -> int | None:
        return self._concurrency_limit.found or None

    def places_for(self, job: Job, now_s: float) -> int:
        self._look(now_s)  # a replica with nothing running here must still outgrow its first guess
        is_interactive = job.service_class is ServiceClass.INTERACTIVE
        return self.limit if is_interactive else self._outside_headroom(now_s)[0]

    def token_target_s(self, config: SchedulerConfig) -> float:
        """The strictest among its streams."""
        return min(
            (config.classes[each].token_s for each, count in self._classes.items() if count), default=math.inf
        )

    def admits(self, job: Job, config: SchedulerConfig, now_s: float, *, receives: bool = False) -> bool:
        """`receives`: another backend would read the prompt."""
        if not self._jobs:
            return True
        self._look(now_s)
        if job.service_class is ServiceClass.INTERACTIVE:
            places, share, window_s = self.limit, 1.0, 2 * self.prefills.window_s
        else:
            (places, share), window_s = self._outside_headroom(now_s), self.prefills.window_s
        return (
            len(self._jobs) < places
            and (receives or self.prefills.backlog_s(now_s) < window_s)
            and self.memory.used(self.capacity.kv_tokens, footprint_tokens(job)) < share * self.memory.fill
            and not (self._decoding and self._is_too_slow(config))
        )

    def started(self, job: Job, now_s: float) -> None:
        self._jobs[job] = None
        self.memory.started(job)
        self._concurrency_limit.started(job.prompt_tokens - job.cached_tokens)
        self.short_answer_tokens += (1 - _ANSWER_DECAY) * (job.length.low - self.short_answer_tokens)
        if job.state.prefill_worker is None:
            self.reads(job, now_s)
        elif job.streams:
            self._receiving.add(job)
        if job.service_class is ServiceClass.INTERACTIVE:
            self._interactive_s = now_s

    def reads(self, job: Job, now_s: float) -> None:
        self._receiving.discard(job)
        if job.streams and job in self._jobs and job not in self.prefills and job not in self._decoding:
            self.prefills.add(job, job.cached_tokens)
            self.itl.look(self._decoding, now_s, prefilling=True)

    def first_token(self, job: Job, now_s: float) -> None:
        if job in self.prefills:
            self.prefills.first_token(job, self.itl.token_s, now_s, queueing=self._queueing)
            self.recent_stalls.add((job.prompt_tokens - job.cached_tokens) * self.prefills.s_per_token, now_s)
        elif job in self._receiving:
            self._receiving.remove(job)
        else:
            return
        self._decoding[job] = None
        self._classes[job.service_class] += 1
        self.itl.look(self._decoding, now_s, prefilling=bool(self.prefills))

    def ended(self, job: Job, served: Served, elapsed_s: float, now_s: float) -> None:
        if job not in self._jobs:  # it began before the engine was known to batch
            return
        del self._jobs[job]
        self.memory.ended(job)
        self.prefills.discard(job)
        self._receiving.discard(job)
        self.itl.forget(job)
        if job in self._decoding:
            del self._decoding[job]
            self._classes[job.service_class] -= 1
        if not served.whole or not served.output_tokens:
            return
        if not self._decoding:
            self.itl.learn(served.output_tokens, served.decode_s or elapsed_s)
        if not self._has_metrics:
            self._latency_limit.learn(
                served.prompt_tokens, served.output_tokens, elapsed_s, self._in_all, now_s
            )
            self._set_limit()

    def own_part(self, job: Job, served: Served) -> Served:
        """A first token's wait includes others' prefills, which say nothing of this job's own cost."""
        if served.prefill_s is None or not self.prefills.is_learned:
            return served
        tokens = max(job.prompt_tokens - job.cached_tokens, 0)
        return replace(served, prompt_tokens=tokens, prefill_s=tokens * self.prefills.s_per_token)

    def read(self, load: Load | None, now_s: float) -> None:
        self._has_metrics, self._scraped_s = load is not None, now_s
        self._queueing = load is not None and load.waiting > 0
        self.memory.read(load, self.capacity.kv_tokens, self._unallocated_tokens(load, now_s) if load else 0)
        self._set_limit()
        if load:
            self._read_concurrency(load.running, load.waiting, now_s)

    def _read_concurrency(self, running: int, waiting: int, now_s: float) -> None:
        self._concurrency_limit.read(
            running, waiting, now_s, full=self._is_full(now_s), counted=self._has_metrics
        )
        self._set_limit()

    def _set_limit(self) -> None:
        limit = self._concurrency_limit.limit
        self.limit = limit if self._has_metrics else int(min(limit, self._latency_limit.limit))

    def _outside_headroom(self, now_s: float) -> tuple[int, float]:
        """The places, and the share of KV memory, that any class may take."""
        if now_s < self._interactive_s + _IN_USE_S:
            kept = (
                math.ceil(_HEADROOM_IN_USE * self.limit) if self.limit >= _FEWEST_PLACES_FOR_HEADROOM else 0
            )
            return self.limit - kept, 1 - _HEADROOM_IN_USE
        return self.limit - int(_HEADROOM * self.limit), 1 - _HEADROOM

    @property
    def _in_all(self) -> int:
        return len(self._jobs) + self.elsewhere

    def _is_full(self, now_s: float) -> bool:
        return (
            self.limit == self._concurrency_limit.limit and self._in_all >= self._outside_headroom(now_s)[0]
        )

    def _look(self, now_s: float) -> None:
        self.itl.look(self._decoding, now_s, prefilling=bool(self.prefills))
        if self._has_metrics and now_s > self._scraped_s + _TRUSTED_S:
            self.read(None, now_s)
        if not self._has_metrics and now_s >= self._read_s + _READING_INTERVAL_S:
            # What its metrics would say, going by whose first token is late.
            self._read_s = now_s
            started = self._in_all - len(self.prefills) - len(self._receiving)
            self._read_concurrency(started, self.prefills.overdue_count(now_s), now_s)

    def _is_too_slow(self, config: SchedulerConfig) -> bool:
        """A target that it misses even at its best is no reason to hold anything back."""
        best_s = self.itl.best_token_s
        floor_s = 0.0 if best_s == math.inf else 2 * best_s
        targets_s = (config.classes[each].token_s for each, count in self._classes.items() if count)
        return any(floor_s < target_s and self.itl.misses(_ITL_MARGIN * target_s) for target_s in targets_s)

    def _unallocated_tokens(self, load: Load, now_s: float) -> float:
        newest_first = reversed(self._jobs)
        unseen = max(len(self._jobs) - load.running, 0)  # in its queue, or still on the way
        tokens = sum(map(footprint_tokens, itertools.islice(newest_first, unseen)))
        for job in newest_first:
            if job in self.prefills or job in self._receiving:
                tokens += footprint_tokens(job) - job.cached_tokens
            elif job.streams or self.itl.token_s is None:
                tokens += growth_tokens(job, job.progress.tokens)
            else:
                tokens += growth_tokens(job, (now_s - (job.state.started_s or now_s)) / self.itl.token_s)
        return tokens
