"""What a server says of its models and its set-up, through every engine's adapter."""

import json

import httpx
import orjson

from sidecar.engines.base import Engine
from sidecar.engines.llamacpp import LlamaCpp
from sidecar.engines.llamaswap import LlamaSwap
from sidecar.engines.ollama import Ollama
from sidecar.engines.sglang import SGLang
from sidecar.engines.vllm import Vllm
from sidecar.protocols import codec_of

_MODELS = [
    {"id": "base model", "root": "/m", "owned_by": "vllm", "max_model_len": 4096, "aliases": ["b"]},
    {"id": "other", "root": "/m", "parent": None},
    {"id": "adapter", "parent": "other"},
]
_PAGES = [
    {"data": _MODELS, "version": "1"},
    {"models": [{"name": "host/library/M", "context_length": 8}, {"name": "c:1", "remote_host": "h"}]},
    {"total_slots": 2, "default_generation_settings": {"n_ctx": 8}, "build_info": "b1"},
    {"version": "1", "enable_lora": True, "max_loras_per_batch": 2, "max_total_num_tokens": 8, "dp_size": 2},
    {
        "role": "router",
        "data": [{"id": "a b", "status": {"value": "loaded", "args": ["-np", "2", "-c", "8"]}}],
    },
    {"data": _MODELS, "running": [{"model": "other", "state": "ready", "cmd": "llama-server -np 2 -c 8"}]},
]
SEEDS = [json.dumps(page).encode() for page in _PAGES]


async def check(data):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=data))
    http = httpx.AsyncClient(base_url="http://backend", transport=transport)
    for kind in (Engine, Ollama, LlamaCpp, LlamaSwap, Vllm, SGLang):
        engine = kind(http, None)
        await engine.refresh()
        capacity, model_list = engine.capacity(), engine.model_list
        assert 1 <= capacity.slots <= 10**7
        assert all(size is None or 0 < size < 2**63 for size in (capacity.kv_tokens, capacity.max_adapters))
        assert (
            model_list.adapters <= model_list.queue_keys.keys() and model_list.bases <= model_list.spellings
        )
        assert not any(" " in queue_key for queue_key in (*model_list.spellings, *engine.loaded))
        assert all(map(model_list.base_of, model_list.queue_keys))
        orjson.dumps([engine.version, *model_list.queue_keys, *engine.loaded])
        for name in model_list.queue_keys:
            assert engine.queue_key(codec_of("/v1/completions").read({"model": name})).model in {
                *model_list.bases,
                "",
            }
