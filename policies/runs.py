"""The runs that the scheduler has lately seen, and the step that each has in flight."""

import itertools
from collections.abc import Hashable

from policies.bounded import Recent
from policies.job import Job
from policies.run import LONG_PROMPT_TOKENS, Gaps, Run

MAX_RUNS = 4096


class Runs:
    def __init__(self) -> None:
        self.recent: Recent[Hashable, Run] = Recent(MAX_RUNS)
        self.in_flight: dict[Run, Job] = {}
        self._numbers = itertools.count(1)
        self._tool_gaps = Gaps()  # of all runs

    def arrived(self, job: Job) -> None:
        """A request beside its run's step belongs to no run."""
        if job.session is None or job.prompt_tokens < LONG_PROMPT_TOKENS or not job.answers:
            return
        run = self.recent.get(job.session) or Run(number=next(self._numbers))
        if run in self.in_flight:
            return
        self.recent[job.session], self.in_flight[run], job.state.run = run, job, run
        run.tenant, run.tenant_name = job.tenant, job.tenant_name
        if run.model == job.model:
            job.state.repeated_tokens = int(min(run.tokens, job.prompt_tokens, job.unchanged_tokens))
        run.service_class, run.model = job.service_class, job.model
        # A retry has the arrival of its first try, so its client's timeout is not taken for a tool's time.
        if run.steps and (gap_s := job.arrival_s - run.ended_s) >= 0:
            run.learn_step(job.prompt_tokens, job.state.repeated_tokens, gap_s)
            if run.called_tool:
                self._tool_gaps.add(gap_s)

    def answered(self, job: Job, output_tokens: float, *, called_tool: bool, now_s: float) -> None:
        """Call while it still has its backend."""
        if (run := job.state.run) is None:
            return
        run.backend, run.ended_s, run.called_tool = job.state.backend, now_s, called_tool
        run.tokens = job.prompt_tokens + output_tokens
        run.steps += 1
        run.prompt_tokens += job.prompt_tokens
        run.cached_tokens += job.cached_tokens
        if run.steps == 1:  # until it has a gap of its own
            run.tool_gaps.typical_s = self._tool_gaps.typical_s

    def ended(self, job: Job, now_s: float) -> None:
        if run := job.state.run:
            del self.in_flight[run]
            run.served_s += job.state.served_s
            run.waited_s += now_s - job.arrival_s - job.state.served_s
