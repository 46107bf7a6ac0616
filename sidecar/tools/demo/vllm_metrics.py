"""A batching engine's state, under vLLM's Prometheus names."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from policies.simulation.batching_engine import BatchingEngine
from sidecar.tools.demo.live_engine import LiveEngine


class VllmMetrics(Collector):
    def __init__(self, engine: LiveEngine[BatchingEngine], model: str) -> None:
        self._engine = engine
        self._model = model

    def collect(self) -> Iterator[Metric]:
        spec, stats = self._engine.model.spec, self._engine.model.stats(time.monotonic())
        labels = {"engine": "0", "model_name": self._model}
        yield _gauge("num_requests_running", stats.running, labels)
        yield _gauge("num_requests_waiting", stats.waiting, labels)
        yield _gauge("kv_cache_usage_perc", stats.kv_used, labels)
        yield _counter("num_preemptions", stats.preemptions, labels)
        yield _counter("prefix_cache_queries", stats.prefix_queries, labels)
        yield _counter("prefix_cache_hits", stats.prefix_hits, labels)
        yield _counter("generation_tokens", self._engine.tokens_generated, labels)
        cache = {
            "engine": "0",
            "block_size": str(spec.block_tokens),
            "num_gpu_blocks": str(spec.kv_tokens // spec.block_tokens),
            "enable_prefix_caching": str(spec.prefix_cache),
        }
        yield _gauge("cache_config_info", 1, cache)
        adapters = {
            "max_lora": str(spec.max_adapters),
            "running_lora_adapters": self._adapters(started=True),
            "waiting_lora_adapters": self._adapters(started=False),
        }
        yield _gauge("lora_requests_info", time.time(), adapters)

    def _adapters(self, *, started: bool) -> str:
        jobs = (job for job in self._engine.jobs if (job.started_s is not None) == started)
        return ",".join(sorted({job.adapter for job in jobs if job.adapter}))


def _gauge(name: str, value: float, labels: dict[str, str]) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", "Simulated.", labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _counter(name: str, value: float, labels: dict[str, str]) -> Metric:
    family = CounterMetricFamily(f"vllm:{name}", "Simulated.", labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
