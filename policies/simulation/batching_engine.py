"""A model of vLLM's V1 engine, driven like `SlotEngine`. `batching_spec` derives its speed.

- A step gives each decoding sequence a token, and spends the rest of its budget on prefills, in order.
- Jobs wait in order of priority, then arrival. One that lacks KV room holds up those behind it; one whose
  adapter would be over the limit is passed over.
- When the KV cache is full, the newest sequence is preempted. It waits first in line, then recomputes.
- Arrivals and cancellations take effect when the step ends.

Unlike vLLM, it takes room for a whole prompt at once, and cannot reuse the KV of an answer.

No cost depends on the size of the batch: each sequence knows at which step it ends, and a run of steps that
only decode is one `_Stretch`.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.engine_model import ROUNDING_STEPS, EngineJob, Event, EventKind
from policies.simulation.kv_cache import KvCache

__all__ = ["BatchingEngine", "BatchingSpec", "BatchingStats"]


class BatchingStats(NamedTuple):
    running: int
    waiting: int
    kv_used: float  # from 0 to 1; a cached block that no sequence holds counts as free
    preemptions: int  # this and the next two are totals since the start
    prefix_queries: int  # tokens looked up, not counting those of a recomputation
    prefix_hits: int


@dataclass(slots=True, eq=False)
class _Sequence:
    job: EngineJob
    blocks: Sequence[Hashable]
    # While it decodes, these three stay as they were at step `decodes_from`.
    produced: int = 0
    computed: int = 0  # tokens with KV
    unhashed: int = 0  # tokens of room that it holds besides `blocks`
    decodes_from: int | None = None


@dataclass(slots=True)
class _Stretch:
    """Steps of one batch. Each is longer than the last, because the contexts grow."""

    start_s: float
    first_s: float
    growth_s: float
    steps: int

    def time_after(self, steps: int) -> float:
        return self.start_s + steps * (self.first_s + self.growth_s * (steps - 1) / 2)

    def steps_by(self, now_s: float) -> int:
        """The inverse of `time_after`, for a time before the end."""
        elapsed_s, linear_s = now_s - self.start_s, self.first_s - self.growth_s / 2
        steps = 2 * elapsed_s / (linear_s + math.sqrt(linear_s**2 + 2 * self.growth_s * elapsed_s))
        return min(int(steps + ROUNDING_STEPS), self.steps - 1)


class BatchingEngine:
    def __init__(self, spec: BatchingSpec) -> None:
        self.spec = spec
        self._now_s = -math.inf
        self._events: list[Event] = []
        self._kv = KvCache(spec.kv_tokens)
        self._order = itertools.count()
        self._waiting: dict[EngineJob, _Sequence] = {}
        self._line: list[tuple[float, int, _Sequence]] = []  # a heap of those waiting, and some cancelled
        self._running: dict[EngineJob, _Sequence] = {}  # oldest first
        self._prefilling: list[_Sequence] = []  # between steps, at most one
        self._cancelled: list[_Sequence] = []  # running until the step ends
        self._adapters: Counter[str] = Counter()  # of those running
        self._decoding = 0
        self._context_tokens = 0  # of those decoding
        self._last_steps: list[tuple[int, int, _Sequence]] = []  # a heap of those decoding, and some gone
        self._steps = 0  # made before `_stretch`
        self._stretch: _Stretch | None = None
        self._due_s = math.inf
        self._preemptions = self._prefix_queries = self._prefix_hits = 0

    @property
    def next_event_s(self) -> float | None:
        """When to call `advance` next, though it may find no event; None if the engine is idle."""
        if self._events:
            return self._now_s
        return self._due_s if self._stretch else None

    def advance(self, now_s: float) -> list[Event]:
        self._run_until(now_s)
        events, self._events = self._events, []
        return events

    def submit(self, job: EngineJob, now_s: float) -> None:
        """Raises ValueError if the job would not fit even alone."""
        tokens, most = job.prompt_tokens + job.output_tokens, self.spec.longest_sequence_tokens
        if tokens > most:
            raise ValueError(f"a job of {tokens} tokens is longer than the {most} that the KV cache can hold")
        self._run_until(now_s)
        hashes = job.blocks[: job.prompt_tokens // job.block_tokens] if self.spec.prefix_cache else ()
        sequence = _Sequence(job, [(job.adapter, block) for block in hashes] if job.adapter else hashes)
        self._waiting[job] = sequence
        heapq.heappush(self._line, (job.priority, next(self._order), sequence))
        self._plan_again(now_s)

    def cancel(self, job: EngineJob, now_s: float) -> None:
        produced = self.tokens_produced(job, now_s)
        if job.ended_s is not None:
            return
        job.ended_s, job.final_tokens = now_s, produced
        if self._waiting.pop(job, None) is None:
            self._cancelled.append(self._running[job])
        self._plan_again(now_s)

    def tokens_produced(self, job: EngineJob, now_s: float) -> int:
        self._run_until(now_s)
        if job.prefilled_s is None or job.ended_s is not None:
            return job.final_tokens
        sequence = self._running.get(job) or self._waiting[job]
        if sequence.decodes_from is None or self._stretch is None:
            return sequence.produced
        return sequence.produced + self._steps + self._stretch.steps_by(now_s) - sequence.decodes_from

    def next_token_s(self, job: EngineJob, now_s: float) -> float | None:
        """For a job that has begun its answer, when this step ends. A preempted one gets no token then."""
        self._run_until(now_s)
        if job.prefilled_s is None or job.ended_s is not None or self._stretch is None:
            return None
        return self._stretch.time_after(self._stretch.steps_by(now_s) + 1)

    def stats(self, now_s: float) -> BatchingStats:
        self._run_until(now_s)
        grown = self._decoding * (self._stretch.steps_by(now_s) + 1) if self._stretch else 0
        return BatchingStats(
            running=len(self._running),
            waiting=len(self._waiting),
            kv_used=1 - (self._kv.free_tokens - grown) / self.spec.kv_tokens,
            preemptions=self._preemptions,
            prefix_queries=self._prefix_queries,
            prefix_hits=self._prefix_hits,
        )

    def _run_until(self, now_s: float) -> None:
        if now_s < self._now_s:
            raise ValueError(f"time went back from {self._now_s} to {now_s}")
        self._now_s = now_s
        while self._due_s <= now_s and self._stretch:
            self._complete(self._stretch.steps, self._due_s)
            self._plan(self._due_s)

    def _plan_again(self, now_s: float) -> None:
        if self._stretch is None:
            self._plan(now_s)
        else:
            self._stretch.steps = self._stretch.steps_by(now_s) + 1
            self._due_s = max(now_s, self._stretch.time_after(self._stretch.steps))

    def _plan(self, now_s: float) -> None:
        spec = self.spec
        preempted = self._kv.free_tokens < self._decoding
        while self._kv.free_tokens < self._decoding:
            self._preempt(next(reversed(self._running.values())))

        budget, pairs = spec.chunk_tokens - self._decoding, 0
        sequence = self._prefilling[0] if self._prefilling else None
        while budget and (sequence := sequence or (None if preempted else self._admit(now_s))):
            chunk = min(budget, sequence.job.prompt_tokens + sequence.produced - sequence.computed)
            pairs += chunk * sequence.computed + chunk * (chunk + 1) // 2
            sequence.computed += chunk
            budget -= chunk
            sequence = None

        if not self._running:
            self._stretch, self._due_s = None, math.inf
            return
        steps = 1
        if not (self._prefilling or preempted):
            steps = min(self._next_last_step() - self._steps, self._kv.free_tokens // self._decoding)
        first_s = (
            spec.step_s
            + spec.token_s * (spec.chunk_tokens - budget)
            + spec.kv_read_s * self._context_tokens
            + spec.attention_s * pairs
        )
        self._stretch = _Stretch(now_s, first_s, spec.kv_read_s * self._decoding, steps)
        self._due_s = self._stretch.time_after(steps)

    def _admit(self, now_s: float) -> _Sequence | None:
        admitted, passed_over = None, []
        while self._line and len(self._running) < self.spec.max_running:
            sequence = self._line[0][2]
            job = sequence.job
            if job.ended_s is not None:
                heapq.heappop(self._line)
            elif (
                job.adapter
                and job.adapter not in self._adapters
                and len(self._adapters) >= self.spec.max_adapters
            ):
                passed_over.append(heapq.heappop(self._line))
            else:
                if self._start(sequence, now_s):
                    admitted = heapq.heappop(self._line)[2]
                break
        for entry in passed_over:
            heapq.heappush(self._line, entry)
        return admitted

    def _start(self, sequence: _Sequence, now_s: float) -> bool:
        """False if there is no room."""
        job, block = sequence.job, self.spec.block_tokens
        tokens = job.prompt_tokens + sequence.produced
        room = -(-tokens // block) * block
        shared = self._kv.held_blocks(sequence.blocks) * job.block_tokens
        if room - shared > self._kv.free_tokens - self._decoding:
            return False
        found = self._kv.wait_reason(sequence.blocks, job.block_tokens) * job.block_tokens
        sequence.unhashed = room - len(sequence.blocks) * job.block_tokens
        self._kv.take(sequence.unhashed)
        all_but_last = max(tokens - 1, 0)  # the last token is always computed, to get the next
        sequence.computed = min(found, all_but_last // block * block)
        if job.started_s is None:
            job.started_s, job.cached_tokens = now_s, sequence.computed
            if self.spec.prefix_cache:
                self._prefix_queries += tokens
                self._prefix_hits += job.cached_tokens
            sequence.computed = max(sequence.computed, min(job.received_tokens, all_but_last))
        self._running[job] = self._waiting.pop(job)
        self._prefilling.append(sequence)
        if job.adapter:
            self._adapters[job.adapter] += 1
        return True

    def _complete(self, steps: int, now_s: float) -> None:
        self._steps += steps
        self._context_tokens += self._decoding * steps
        self._kv.take(self._decoding * steps)
        while self._cancelled:
            self._stop(self._cancelled.pop())
        while self._decoding and self._next_last_step() == self._steps:
            self._finish(self._last_steps[0][2], now_s)
        for sequence in self._prefilling.copy():
            if sequence.computed == sequence.job.prompt_tokens + sequence.produced:
                self._end_prefill(sequence, now_s)

    def _next_last_step(self) -> int:
        while True:
            last_step, _, sequence = self._last_steps[0]
            if sequence.decodes_from == last_step - (sequence.job.output_tokens - sequence.produced):
                return last_step
            heapq.heappop(self._last_steps)

    def _end_prefill(self, sequence: _Sequence, now_s: float) -> None:
        job = sequence.job
        sequence.produced += 1
        if job.prefilled_s is None:
            job.prefilled_s = now_s
            self._events.append(Event(now_s, EventKind.PREFILLED, job))
        if sequence.produced >= job.output_tokens:
            self._finish(sequence, now_s)
            return
        self._prefilling.remove(sequence)
        sequence.decodes_from = self._steps
        self._decoding += 1
        self._context_tokens += job.prompt_tokens + sequence.produced
        last_step = self._steps + job.output_tokens - sequence.produced
        heapq.heappush(self._last_steps, (last_step, next(self._order), sequence))

    def _finish(self, sequence: _Sequence, now_s: float) -> None:
        self._stop(sequence)
        job = sequence.job
        job.ended_s, job.final_tokens = now_s, job.output_tokens
        self._events.append(Event(now_s, EventKind.FINISHED, job))

    def _preempt(self, sequence: _Sequence) -> None:
        self._stop(sequence)
        self._preemptions += 1
        self._waiting[sequence.job] = sequence
        heapq.heappush(self._line, (-math.inf, -next(self._order), sequence))

    def _stop(self, sequence: _Sequence) -> None:
        """Take it out of the batch, and free its room."""
        job = self._running.pop(sequence.job).job
        if sequence.decodes_from is None:
            self._prefilling.remove(sequence)
        else:
            decoded = self._steps - sequence.decodes_from
            sequence.produced += decoded
            sequence.unhashed += decoded
            sequence.decodes_from = None
            self._decoding -= 1
            self._context_tokens -= job.prompt_tokens + sequence.produced
        computed_blocks = sequence.computed // job.block_tokens
        self._kv.release(sequence.blocks, job.block_tokens, computed_blocks, sequence.unhashed)
        if job.adapter:
            self._adapters[job.adapter] -= 1
            if not self._adapters[job.adapter]:
                del self._adapters[job.adapter]
