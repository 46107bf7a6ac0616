"""Prometheus metrics of runs, and of the caches that they claim. No series names a run."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from policies.job import WaitReason
from policies.view import SchedulerView
from sidecar.admin.backends import working_set_share
from sidecar.admin.runs import LiveRuns
from sidecar.record import Record


class RunMetrics(Collector):
    def __init__(self, scheduler: SchedulerView, runs: LiveRuns) -> None:
        self._scheduler, self._runs = scheduler, runs
        self._steps = Counter(yes=0, no=0)  # by whether they were held
        self._waited_s = {"yes": 0.0, "no": 0.0}
        self._tokens = Counter(prompt=0, cached=0)

    def observe(self, record: Record) -> None:
        """A first step may be a one-off request, so it counts only if it was held."""
        if record.step is None:
            return
        held = "yes" if WaitReason.CACHE_FULL in record.job.state.wait_reasons else "no"
        if record.step > 1 or held == "yes":
            self._steps[held] += 1
            self._waited_s[held] += record.queue_s
            self._tokens["prompt"] += record.prompt_tokens
            self._tokens["cached"] += record.cached_tokens

    def collect(self) -> Iterator[Metric]:
        now_s = asyncio.get_running_loop().time()
        for name, description, label, values in (
            ("headway_run_steps", "Runs' steps, by whether they were held.", "held", self._steps),
            ("headway_run_wait_seconds", "The time that those steps waited.", "held", self._waited_s),
            ("headway_run_tokens", "Their prompt tokens, and those that were cached.", "kind", self._tokens),
        ):
            counter = CounterMetricFamily(name, description, labels=[label])
            for value, amount in values.items():
                counter.add_metric([value], amount)
            yield counter
        live = GaugeMetricFamily("headway_runs", "Live runs.", labels=["state"])
        for state, runs in self._runs.by_state(now_s).items():
            live.add_metric([state], len(runs))
        claimed = GaugeMetricFamily(
            "headway_backend_working_set_ratio", "Of a paged cache, what runs claim.", labels=["backend"]
        )
        saving = GaugeMetricFamily(
            "headway_backend_cache_saving_ratio",
            "Of a prefill, what keeping a prompt cached saves.",
            labels=["backend"],
        )
        for backend in self._scheduler.backends():
            if (share := working_set_share(backend, now_s)) is not None:
                claimed.add_metric([backend.name], share)
            saving.add_metric([backend.name], backend.cache_saving_share)
        yield from (live, claimed, saving)
