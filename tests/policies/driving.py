"""Builds jobs and drives a scheduler by hand, so that a test states only what it varies."""

from dataclasses import replace

from policies import events
from policies.config import UNLIMITED, PauseConfig, SchedulerConfig
from policies.decisions import Refuse, Start, Stop
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.job import Job, ServiceClass
from policies.ordering import Fair
from policies.queue_key import QueueKey
from policies.scheduler import Scheduler
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import Request, exactly
from policies.view import SchedulerView

INTERACTIVE, AGENT, STANDARD, BATCH = ServiceClass
TOKENS_PER_S = 40  # what a scheduler assumes before it has learned anything
OLLAMA = EngineSpec(slots_per_model=True, max_resident_models=1, load_s=5.0, prompt_cache=True)


class Desk:
    """A scheduler with one backend, and all that it has decided."""

    def __init__(self, policy=Fair, capacity=None, **config):
        self.scheduler = Scheduler(policy(SchedulerConfig(**config)))
        self.now_s = 0.0
        self.started, self.refused = [], {}
        self.scheduler.handle(events.SetCapacity("gpu", capacity or Capacity(1)), 0.0)
        self.observe()

    @property
    def view(self):
        return SchedulerView(self.scheduler)

    def job(self, name, seconds=1.0, queue_key="", **fields):
        fields["queue_key"] = QueueKey.parse(queue_key)
        return Job(id=name, arrival_s=self.now_s, length=exactly(seconds * TOKENS_PER_S), **fields)

    def submit(self, name, seconds=1.0, **fields):
        job = self.job(name, seconds, **fields)
        self.send(events.Submit(job))
        return job

    def finish(self, job, served=None):
        self.send(events.Finish(job, served or Served(0, 0, whole=False)))

    def observe(self, *resident):
        self.send(events.ReportResident("gpu", frozenset(resident)))

    def wait(self, seconds):
        until_s = self.now_s + seconds
        while self.scheduler.wake_at_s <= until_s:
            self.now_s = max(self.now_s, self.scheduler.wake_at_s)
            self.send(events.Tick())
        self.now_s = until_s

    def drain(self):
        """Each job takes as long as was forecast. Returns the names of all that ever started, in order."""
        while job := next(self.scheduler.pool.running(), None):
            self.wait(max(job.state.started_s + job.size_s - self.now_s, 0))
            self.finish(job)
        return self.started

    def send(self, event):
        self.note(self.scheduler.handle(event, self.now_s))

    def note(self, decisions):
        self.started += [each.job.id for each in decisions if isinstance(each, Start)]
        self.refused |= {each.job.id: each for each in decisions if isinstance(each, Refuse)}

    @property
    def outcomes(self):
        return {name: refusal.outcome for name, refusal in self.refused.items()}


class PausingDesk(Desk):
    def __init__(self, *arguments, **config):
        self.stops = []
        super().__init__(*arguments, pausing=PauseConfig(), **config)

    def note(self, decisions):
        self.stops += [each.job for each in decisions if isinstance(each, Stop)]
        super().note(decisions)

    def stop(self, prefill_s=None):
        self.send(events.Stopped(self.stops.pop(), Served(0, 0, prefill_s, whole=False)))


def request(output_tokens=100, prompt_tokens=40, queue_key="", **fields):
    fields["queue_key"] = QueueKey.parse(queue_key)
    fields.setdefault("length", exactly(output_tokens))
    return Request(prompt_tokens=prompt_tokens, output_tokens=output_tokens, **fields)


def patient(policy=Fair, **config):
    return policy(replace(UNLIMITED, **config))


def started_s(row):
    return row.arrival_s + row.queue_s


def ended_s(row):
    return row.arrival_s + row.latency_s


def shares(rows, field, until_s, since_s=0.0):
    """Of the backend's time between two moments."""
    seconds = {}
    for row in rows:
        overlap_s = max(min(ended_s(row), until_s) - max(started_s(row), since_s), 0)
        seconds[getattr(row, field)] = seconds.get(getattr(row, field), 0) + overlap_s
    return {name: each / sum(seconds.values()) for name, each in seconds.items()}
