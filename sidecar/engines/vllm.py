"""vLLM."""

import asyncio
import contextlib

import httpx

from policies.endpoints.capacity import Sleep
from sidecar.engines.base import Engine
from sidecar.engines.metered import MeteredEngine, MetricNames
from sidecar.engines.metrics_parser import MetricsParser, total_of
from sidecar.protocols import Json
from sidecar.protocols.continuations.base import CHAT_PATH
from sidecar.protocols.reading import json_object, positive_count, section

# What shapes a chat prompt. /tokenize knows nothing of sampling.
_PROMPT_FIELDS = (
    "model",
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
)
# A grammar or a beam search would start again, and truncation would drop more of a longer prompt.
_UNRESUMABLE_FIELDS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "use_beam_search",
    "truncate_prompt_tokens",
)
_CACHES = MetricsParser("vllm", ["cache_config_info"])
_ADAPTERS = MetricsParser("vllm", ["lora_requests_info"])
_SLEEP = MetricsParser("vllm", ["engine_sleep_state"])
_SLEEP_TIMEOUT_S = 1.0


class Vllm(MeteredEngine):
    kind = "vllm"
    newest_checked = "0.36.0"
    loads_adapters = True
    resumed_paths = (CHAT_PATH,)
    counts_without_a_slot = transfers_kv = True
    priority_header = b"x-vllm-priority"
    names = MetricNames(
        running=("num_requests_running",),
        waiting=("num_requests_waiting",),
        kv_used=("kv_cache_usage_perc", "gpu_cache_usage_perc"),
        preemptions=("num_preemptions_total",),
    )
    metrics_advice = "Start vLLM without --disable-log-stats."
    priority_flag = "--scheduling-policy priority"
    template_advice = "Give vLLM another --chat-template."
    context_advice = "Raise --max-model-len."
    wake_advice = "Send it POST /wake_up."

    priority_order: str | None = "lower-first"
    _tells_of_sleep = True  # only in its development mode
    _gauge_says_asleep = False

    async def recognises_listing(self, generic: Engine) -> bool:
        # With a key that we lack and no metrics, only /version is left to go by.
        return await super().recognises_listing(generic) or (
            generic.wants_a_key and (await self.get("/version")).keys() == {"version"}
        )

    async def refresh(self) -> None:
        await self.get("/health")  # the web server can outlive the engine
        self.version = self.version or str((await self.get("/version")).get("version", ""))
        self._gauge_says_asleep = False
        await super().refresh()
        asleep = self._gauge_says_asleep or await self._says_asleep()
        self.sleep = Sleep.UNTIL_WOKEN if asleep else Sleep.AWAKE

    def forget(self) -> None:
        super().forget()
        self._tells_of_sleep = True

    def takes_cache_salt(self, path: str) -> bool:
        return True

    def continuation(self, body: Json) -> Json:
        # A min_tokens above the lowered limit is refused, and echo would repeat the answer so far.
        kept = {key: value for key, value in body.items() if key not in ("min_tokens", "echo")}
        return kept | {"continue_final_message": True, "add_generation_prompt": False}

    async def render(self, path: str, body: Json) -> str | None:
        if any(map(body.get, _UNRESUMABLE_FIELDS)) or (tokens := await self._tokenize(body)) is None:
            return None
        rendered = (await self.post("/detokenize", {"tokens": tokens})).get("prompt")
        return rendered if isinstance(rendered, str) else None

    async def has_room_for(self, rendered: str, body: Json) -> bool:
        answer = await self.post("/tokenize", {"prompt": rendered, "add_special_tokens": False})
        count, limit = positive_count(answer.get("count")), positive_count(answer.get("max_model_len"))
        return bool(count and limit and count < limit)

    async def count_prompt(self, path: str, body: Json) -> int | None:
        return len(await self._tokenize(body) or ()) or None

    async def _tokenize(self, body: Json) -> list[int] | None:
        prompt = {field: body[field] for field in _PROMPT_FIELDS if field in body}
        if variables := _template_variables(body):
            prompt["chat_template_kwargs"] = variables
        tokens = (await self.post("/tokenize", prompt)).get("tokens")
        return tokens if isinstance(tokens, list) else None

    async def _says_asleep(self) -> bool:
        """For when its metrics are off. One that is too busy to answer is awake."""
        if self._tells_of_sleep:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SLEEP_TIMEOUT_S):
                    response = await self.http.get("/is_sleeping")
                self._tells_of_sleep = response.status_code != httpx.codes.NOT_FOUND
                return (json_object(response.content) or {}).get("is_sleeping") is True
        return False

    def _read_page(self, page: bytes) -> None:
        states = _SLEEP.samples(page).get("engine_sleep_state", ())
        self._gauge_says_asleep = any(s.labels.get("sleep_state") == "awake" and not s.value for s in states)
        caches = [sample.labels for sample in _CACHES.samples(page).get("cache_config_info", ())]
        self.kv_tokens = total_of(map(_cache_tokens, caches), "cache size") or None
        # It keeps a line for every mix of adapters that it has ever run, and each gives the limit.
        for sample in _ADAPTERS.samples(page, most=1).get("lora_requests_info", ()):
            self.max_adapters = _count(sample.labels, "max_lora") or None


def _template_variables(body: Json) -> Json:
    """A chat request hands its template some fields that /tokenize takes only this way."""
    variables = {field: body[field] for field in ("documents", "reasoning_effort") if body.get(field)}
    thinks = (
        {"enable_thinking": body["reasoning_effort"] != "none"} if "reasoning_effort" in variables else {}
    )
    return thinks | section(body, "chat_template_kwargs") | variables


def _cache_tokens(cache: dict[str, str]) -> int:
    """Only newer releases state it. Counting blocks overstates the cache of a hybrid model."""
    in_blocks = _count(cache, "num_gpu_blocks") * _count(cache, "block_size")
    return _count(cache, "kv_cache_size_tokens") or in_blocks


def _count(labels: dict[str, str], name: str) -> int:
    """0 where the label is missing or reads `None`."""
    value = labels.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 16 else 0
