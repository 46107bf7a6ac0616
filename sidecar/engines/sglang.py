"""SGLang. We never pause its answers, since it can set one aside itself, and lose nothing of it."""

import asyncio
import contextlib
import dataclasses

from policies.endpoints.capacity import Capacity
from policies.queue_key import DEFAULT_QUEUE, QueueKey
from sidecar.engines.base import MIN_CLASS_GAP, Unhealthy
from sidecar.engines.metered import MeteredEngine, MetricNames, by_batch
from sidecar.engines.metrics_parser import MetricsParser, total_of
from sidecar.protocols import Json, Work
from sidecar.protocols.reading import positive_count

_KV_SIZE = ("max_total_num_tokens",)
_CACHES = MetricsParser("sglang", _KV_SIZE)
_SETUP_TIMEOUT_S = 1.0


class SGLang(MeteredEngine):
    kind = "sglang"
    newest_checked = "1.0.1"
    loads_adapters = True
    preempts_by_priority = True
    priority_header = b"x-override-priority"
    names = MetricNames(
        running=("num_running_reqs",),
        waiting=("num_queue_reqs",),
        kv_used=("token_usage",),
        preemptions=("num_retracted_requests_total",),
        progress=("realtime_tokens_total", "prompt_tokens_total", "generation_tokens_total"),
    )
    metrics_advice = "Start SGLang with --enable-metrics."
    priority_flag = "--enable-priority-scheduling"

    _preempts_by_class = False

    async def refresh(self) -> None:
        await super().refresh()  # not /health, which makes it generate a token
        if not self.version:
            # The answer waits for its scheduler, which may be in a long prefill. That is not ill health.
            with contextlib.suppress(TimeoutError, Unhealthy):
                async with asyncio.timeout(_SETUP_TIMEOUT_S):
                    self._read_setup(await self.get("/server_info") or await self.get("/get_server_info"))

    def capacity(self) -> Capacity:
        return dataclasses.replace(super().capacity(), preempts_by_class=self._preempts_by_class)

    def takes_cache_salt(self, path: str) -> bool:
        """Some of its other routes refuse a field that they do not know."""
        return (
            path.endswith(("/completions", "/v1/responses", "/v1/messages", "/invocations"))
            or path == "/generate"
        )

    def adapter(self, work: Work) -> str | None:
        """A request names one as `base:adapter`. Its name alone gets the base model."""
        model = work.prompt.model
        name = (
            model.rpartition(":")[2].strip()
            if ":" in model and model not in self.model_list.queue_keys
            else ""
        )
        return name if name in self.model_list.adapters else None

    def adapter_path(self, *, load: bool) -> str:
        return super().adapter_path(load=load).removeprefix("/v1")

    def queue_key(self, work: Work) -> QueueKey:
        return self.model_list.queue_keys.get(self.adapter(work) or work.prompt.model, DEFAULT_QUEUE)

    def _read_page(self, page: bytes) -> None:
        self.kv_tokens = total_of(by_batch(_CACHES.samples(page), _KV_SIZE), "cache size") or self.kv_tokens

    def _read_setup(self, setup: Json) -> None:
        self.version = str(setup.get("version", ""))
        if setup.get("enable_lora"):
            self.max_adapters = positive_count(setup.get("max_loras_per_batch"))
        if rank_tokens := positive_count(setup.get("max_total_num_tokens")):
            self.kv_tokens = self.kv_tokens or rank_tokens * (positive_count(setup.get("dp_size")) or 1)
        threshold = setup.get("priority_scheduling_preemption_threshold")
        preempts = bool(setup.get("enable_priority_scheduling")) and not setup.get(
            "disable_priority_preemption"
        )
        self._preempts_by_class = preempts and isinstance(threshold, int) and threshold < MIN_CLASS_GAP
        if setup.get("enable_priority_scheduling"):
            is_reversed = setup.get("schedule_low_priority_values_first")
            self.priority_order = "lower-first" if is_reversed else "higher-first"
        elif setup:
            self.priority_order = "none"
