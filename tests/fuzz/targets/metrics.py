"""A Prometheus page, through the vLLM and SGLang adapters."""

import math

import httpx

from sidecar.engines.sglang import SGLang
from sidecar.engines.vllm import Vllm

SEEDS = [
    b"# TYPE vllm:num_requests_running gauge\n"
    b'vllm:num_requests_running{engine="0",model_name="a \\"b\\""} 2.0\n'
    b'vllm:num_requests_running{engine="1",model_name="m"} 1.0 1700000000\n'
    b'vllm:num_requests_waiting{engine="0"} 3.0\nvllm:kv_cache_usage_perc{engine="0"} 0.5\n'
    b"vllm_num_preemptions_total 4\nvllm:prompt_tokens_total 1e3\n"
    b'vllm:cache_config_info{block_size="16",num_gpu_blocks="100",kv_cache_size_tokens="None"} 1.0\n'
    b'vllm:lora_requests_info{max_lora="2",running_lora_adapters="a,b"} 1.7e9\n',
    b'sglang:num_running_reqs{tp_rank="0",priority=""} 2.0\nsglang:num_running_reqs{priority="1"} 2.0\n'
    b'sglang:num_queue_reqs{tp_rank="0"} 1.0\nsglang:num_queue_reqs{tp_rank="1"} 1.0\n'
    b"sglang:token_usage 0.25\nsglang:max_total_num_tokens 1000\n# EOF",
    b"vllm:num_requests_running -1\nvllm:num_requests_waiting 0\n",
    b"vllm:num_requests_running 0\nvllm:num_requests_waiting NaN\n",
]


async def check(data):
    def answer(request):
        return httpx.Response(200, content=data if request.url.path == "/metrics" else b"{}")

    http = httpx.AsyncClient(base_url="http://backend", transport=httpx.MockTransport(answer))
    engine = (SGLang if b"sglang" in data else Vllm)(http, None)
    await engine.refresh()
    load, capacity = await engine.load(), engine.capacity()
    assert (load is None) == bool(engine.metrics_problem)
    assert (engine.metrics_problem or "").isprintable() and len(engine.metrics_problem or "") < 200
    # The admin API writes these as 64-bit integers.
    assert all(size is None or 0 < size < 2**63 for size in (capacity.kv_tokens, capacity.max_adapters))
    if load:
        assert 0 <= load.running < 2**63 and 0 <= load.waiting < 2**63
        assert 0 <= (load.kv_used or 0) <= 1 and 0 <= load.preemptions < math.inf
