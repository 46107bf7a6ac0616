"""A hosted API: it has no metrics and no queue, and each answer takes its own time."""

import heapq
import math
from dataclasses import dataclass

from policies import events
from policies.endpoints.capacity import Capacity
from policies.estimates.cost_model import Served
from policies.job import Job
from policies.scheduler import Scheduler
from policies.simulation.workload import exactly
from tests.policies.driving import patient


@dataclass(eq=False)
class Answer:
    arrival_s: float
    ttft_s: float = 0.1
    token_s: float = 0.02
    tokens: int = 100
    prompt_tokens: int = 500
    started_s: float = math.inf

    def produced_tokens(self, now_s):
        decode_s = now_s - self.started_s - self.ttft_s
        return min(1 + decode_s // self.token_s, self.tokens) if decode_s > -1e-9 else 0


def waits_s(answers):
    """How long each was held back."""
    scheduler = Scheduler(patient())
    scheduler.handle(events.SetCapacity("api", Capacity(256, adaptive=True)), 0)
    due, running = [], {}
    for place, each in enumerate(answers):
        sizes = {"prompt_tokens": each.prompt_tokens, "length": exactly(each.tokens)}
        job = Job(id=str(place), arrival_s=each.arrival_s, streams=True, **sizes)
        heapq.heappush(due, (each.arrival_s, place, events.Submit(job)))
    while due:
        if (now_s := scheduler.wake_at_s) < due[0][0]:
            event = events.Tick()
        else:
            now_s, _, event = heapq.heappop(due)
        for job, each in running.items():
            job.progress.tokens = each.produced_tokens(now_s)
        starts = scheduler.handle(event, now_s)
        if isinstance(event, events.Finish):
            del running[event.job]
        for job in (start.job for start in starts):
            each, place = answers[int(job.id)], int(job.id)
            running[job] = each
            each.started_s, first_s, decode_s = now_s, now_s + each.ttft_s, each.tokens * each.token_s
            served = Served(each.prompt_tokens, each.tokens, each.ttft_s, decode_s)
            heapq.heappush(due, (first_s, place, events.FirstToken(job)))
            heapq.heappush(due, (first_s + decode_s, place, events.Finish(job, served)))
    return [each.started_s - each.arrival_s for each in answers]
