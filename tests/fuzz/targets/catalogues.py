"""What a server says of its models and its set-up, through every engine's adapter."""

import json

import httpx
import orjson

from sidecar.backends.engine import Engine
from sidecar.backends.llamacpp import LlamaCpp
from sidecar.backends.llamaswap import LlamaSwap
from sidecar.backends.ollama import Ollama
from sidecar.backends.sglang import SGLang
from sidecar.backends.vllm import Vllm
from sidecar.dialects import dialect_of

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
        capacity, catalogue = engine.capacity(), engine.catalogue
        assert 1 <= capacity.slots <= 10**7
        assert all(size is None or 0 < size < 2**63 for size in (capacity.kv_tokens, capacity.max_adapters))
        assert catalogue.adapters <= catalogue.lanes.keys() and catalogue.bases <= catalogue.spellings
        assert not any(" " in lane for lane in (*catalogue.spellings, *engine.loaded))
        assert all(catalogue.lanes.values())
        orjson.dumps([engine.version, *catalogue.lanes, *engine.loaded])
        for name in catalogue.lanes:
            assert engine.lane(dialect_of("/v1/completions").read({"model": name})) in {*catalogue.bases, ""}
