"""A model of an LLM engine with slots, shared by the simulator, the demo and the tests.

It has no clock. The caller passes the time, which never goes back, and asks `next_event_s` when to come
again. A request costs two events however long its answer is: every sequence in a batch gains one token a
step, so a runner counts steps, and each sequence knows from its start at which step it ends.

What it models:

- A job waits for a slot, first come first served, then prefills, which yields its first token, then decodes.
- Prefills run one at a time and stall decoding. Cancelling does not cut one short.
- A step takes longer as the batch grows.
- With `slots_per_model`, as on Ollama, each resident model has a runner of its own, and runners do not slow
  each other. A job for a resident model goes straight to it. The others wait in one line, which stands
  still until the first one's model has been given room and has loaded. Only an idle model is unloaded.
- With `prompt_cache`, a slot remembers its last conversation. A new one takes the slot that was freed last,
  so it evicts a cache even when another slot is empty, as on Ollama.
"""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from policies.simulation.engine_model import ROUNDING_STEPS, EngineJob, Event, EventKind


@dataclass(frozen=True, slots=True)
class EngineSpec:
    slots: int = 1
    prefill_tokens_per_s: float = 2000.0
    decode_tokens_per_s: float = 50.0  # for a sequence that runs alone
    batch_slowdown: float = 0.1  # each further sequence adds this share of a lone step to every step
    slots_per_model: bool = False
    max_resident_models: int | None = None  # needs `slots_per_model`
    load_s: float = 0.0
    prompt_cache: bool = False

    def __post_init__(self) -> None:
        for name in ("slots", "prefill_tokens_per_s", "decode_tokens_per_s", "max_resident_models"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above zero, not {value}")
        for name in ("batch_slowdown", "load_s"):
            if not (value := getattr(self, name)) >= 0:
                raise ValueError(f"{name} must be zero or more, not {value}")
        if self.max_resident_models is not None and not self.slots_per_model:
            raise ValueError("max_resident_models needs slots_per_model")


class SlotEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.loads = 0  # how many times a model has been loaded
        self._now_s = -math.inf
        self._runners: dict[str, _Runner] = {}  # least recently used first
        self._awaiting_load: OrderedDict[EngineJob, None] = OrderedDict()
        self._loading: tuple[float, str] | None = None  # when it will be resident, and which
        self._events: list[Event] = []

    @property
    def resident_models(self) -> list[str]:
        return list(self._runners)

    @property
    def next_event_s(self) -> float | None:
        """When to call `advance` next; None if the engine is idle. Any other call may change it."""
        if self._events:
            return self._now_s
        due_s = min([self._loaded_s, *(runner.due_s for runner in self._runners.values())])
        return None if due_s == math.inf else due_s

    def advance(self, now_s: float) -> list[Event]:
        """All that has happened up to `now_s` and was not yet reported, in order."""
        self._run_until(now_s)
        events, self._events = self._events, []
        return events

    def submit(self, job: EngineJob, now_s: float) -> None:
        self._run_until(now_s)
        if self._key(job) in self._runners:
            self._hand_over(job, now_s)
        else:
            self._awaiting_load[job] = None
            self._load_models(now_s)

    def cancel(self, job: EngineJob, now_s: float) -> None:
        """End a submitted job, with no event. Does nothing to one that has ended."""
        self._run_until(now_s)
        if job.ended_s is not None:
            return
        if job in self._awaiting_load:
            del self._awaiting_load[job]
            job.ended_s = now_s
        else:
            self._runners[self._key(job)].cancel(job, now_s)
        self._load_models(now_s)

    def tokens_produced(self, job: EngineJob, now_s: float) -> int:
        self._run_until(now_s)
        if job.prefilled_s is None or job.ended_s is not None:
            return job.final_tokens
        return self._runners[self._key(job)].tokens_produced(job, now_s)

    def next_token_s(self, job: EngineJob, now_s: float) -> float | None:
        """When a decoding job's next token is due if the batch stays as it is; None for any other job."""
        self._run_until(now_s)
        if job.prefilled_s is None or job.ended_s is not None:
            return None
        return self._runners[self._key(job)].next_token_s(job, now_s)

    @property
    def _loaded_s(self) -> float:
        return self._loading[0] if self._loading else math.inf

    def _key(self, job: EngineJob) -> str:
        return job.model if self.spec.slots_per_model else ""

    def _run_until(self, now_s: float) -> None:
        if now_s < self._now_s:
            raise ValueError(f"time went back from {self._now_s} to {now_s}")
        self._now_s = now_s
        while True:
            runner = min(self._runners.values(), key=lambda runner: runner.due_s, default=None)
            due_s = min(self._loaded_s, runner.due_s if runner else math.inf)
            if due_s > now_s or due_s == math.inf:
                return
            if runner and runner.due_s == due_s:
                self._events += runner.fire()
            self._load_models(due_s)

    def _hand_over(self, job: EngineJob, now_s: float) -> None:
        key = self._key(job)
        self._runners[key] = self._runners.pop(key)
        self._runners[key].submit(job, now_s)

    def _load_models(self, now_s: float) -> None:
        while True:
            if self._loading:
                if self._loaded_s > now_s:
                    return
                self._runners[self._loading[1]], self._loading = _Runner(self.spec, now_s), None
            if (job := next(iter(self._awaiting_load), None)) is None:
                return
            if self._key(job) in self._runners:
                del self._awaiting_load[job]
                self._hand_over(job, now_s)
            elif self._make_room():
                self._loading = now_s + self.spec.load_s, self._key(job)
                self.loads += 1
            else:
                return

    def _make_room(self) -> bool:
        if len(self._runners) != self.spec.max_resident_models:
            return True
        idle = next((key for key, runner in self._runners.items() if runner.due_s == math.inf), None)
        if idle is not None:
            del self._runners[idle]
        return idle is not None


class _Cache(NamedTuple):
    """What a free slot remembers."""

    conversation: Hashable | None = None
    tokens: int = 0


class _Runner:
    """One loaded model: its slots, its batch, and the jobs that wait for them."""

    def __init__(self, spec: EngineSpec, ready_s: float) -> None:
        self.due_s = math.inf  # when to call `fire`; infinite when idle
        self._spec = spec
        self._free_slots = [_Cache()] * spec.slots
        self._waiting: OrderedDict[EngineJob, None] = OrderedDict()
        self._prefilling: deque[tuple[float, EngineJob]] = deque()  # each with the time that its prefill ends
        self._first_step: dict[EngineJob, float] = {}  # the batch
        self._last_steps: list[tuple[float, int, EngineJob]] = []  # the batch again, as a heap
        self._tiebreak = itertools.count()
        # `_steps` had been made by `_decodes_from_s`, which lies ahead during a prefill.
        self._steps = 0.0
        self._decodes_from_s = ready_s

    def submit(self, job: EngineJob, now_s: float) -> None:
        self._count_steps(now_s)
        self._waiting[job] = None
        self._fill_slots(now_s)

    def cancel(self, job: EngineJob, now_s: float) -> None:
        self._count_steps(now_s)
        if job in self._first_step:
            self._last_steps = [entry for entry in self._last_steps if entry[2] is not job]
            heapq.heapify(self._last_steps)
            self._release(job, self.tokens_produced(job, now_s))
        self._waiting.pop(job, None)
        job.ended_s = now_s  # one that is prefilling keeps its slot until `fire` sees this
        self._fill_slots(now_s)

    def fire(self) -> list[Event]:
        """Make the change that is due at `due_s`."""
        now_s = self.due_s
        self._count_steps(now_s)
        events = []
        if self._prefilling:
            _, job = self._prefilling.popleft()
            if job.ended_s is None:
                job.prefilled_s = now_s
                events.append(Event(now_s, EventKind.PREFILLED, job))
            if job.ended_s is not None:
                self._release(job, 0)
            elif job.output_tokens <= 1:
                events.append(self._finish(job, now_s))
            else:
                self._first_step[job] = self._steps
                last_step = self._steps + job.output_tokens - 1
                heapq.heappush(self._last_steps, (last_step, next(self._tiebreak), job))
        else:
            # Sequences that end on the same step end together, before a newcomer's prefill can stall them.
            self._steps = max(self._steps, self._last_steps[0][0])
            while self._last_steps and self._last_steps[0][0] <= self._steps + ROUNDING_STEPS:
                events.append(self._finish(heapq.heappop(self._last_steps)[2], now_s))
        self._fill_slots(now_s)
        return events

    def tokens_produced(self, job: EngineJob, now_s: float) -> int:
        steps = int(self._steps_at(now_s) - self._first_step[job] + ROUNDING_STEPS)
        return min(1 + steps, job.output_tokens - 1)  # the last token comes with the FINISHED event

    def next_token_s(self, job: EngineJob, now_s: float) -> float:
        return self._time_of(self._first_step[job] + self.tokens_produced(job, now_s))

    def _step_s(self) -> float:
        slowdown = 1 + self._spec.batch_slowdown * (len(self._first_step) - 1)
        return slowdown / self._spec.decode_tokens_per_s

    def _steps_at(self, now_s: float) -> float:
        if not self._first_step or now_s <= self._decodes_from_s:
            return self._steps
        return self._steps + (now_s - self._decodes_from_s) / self._step_s()

    def _time_of(self, step: float) -> float:
        return self._decodes_from_s + max(0.0, step - self._steps) * self._step_s()

    def _count_steps(self, now_s: float) -> None:
        """Call before the batch changes, since its size sets the time of a step."""
        self._steps = self._steps_at(now_s)
        self._decodes_from_s = max(self._decodes_from_s, now_s)

    def _fill_slots(self, now_s: float) -> None:
        while self._waiting and self._free_slots:
            job, _ = self._waiting.popitem(last=False)
            job.started_s = now_s
            job.cached_tokens = self._take_slot(job)
            self._decodes_from_s += (job.prompt_tokens - job.cached_tokens) / self._spec.prefill_tokens_per_s
            self._prefilling.append((self._decodes_from_s, job))
        if self._prefilling:
            self.due_s = self._prefilling[0][0]
        else:
            self.due_s = self._time_of(self._last_steps[0][0]) if self._last_steps else math.inf

    def _take_slot(self, job: EngineJob) -> int:
        """Returns how much of the job's prompt the slot already holds."""
        if self._spec.prompt_cache and job.conversation is not None:
            for cache in self._free_slots:
                if cache.conversation == job.conversation:
                    self._free_slots.remove(cache)
                    # The last token is always evaluated, to get the first of the answer.
                    return int(min(cache.tokens, job.unchanged_tokens, max(job.prompt_tokens - 1, 0)))
        self._free_slots.pop()
        return 0

    def _finish(self, job: EngineJob, now_s: float) -> Event:
        job.ended_s = now_s
        self._release(job, job.output_tokens)
        return Event(now_s, EventKind.FINISHED, job)

    def _release(self, job: EngineJob, tokens_produced: int) -> None:
        job.final_tokens = tokens_produced
        self._first_step.pop(job, None)
        self._free_slots.append(_Cache(job.conversation, job.prompt_tokens + tokens_produced))
