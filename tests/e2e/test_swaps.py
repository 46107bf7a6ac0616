"""On a real Ollama with room for one model, alternating requests do not alternate loads."""

import asyncio

import httpx
import pytest

from testbed import servers
from tests.support.proxy import eventually, running_proxy

ALTERNATIVES = {
    "models": ({"model": "smol"}, {"model": "smol-b"}),
    "options": ({"model": "smol", "num_ctx": 1024}, {"model": "smol", "num_ctx": 1024, "num_batch": 64}),
}


@pytest.mark.parametrize("pair", ALTERNATIVES.values(), ids=ALTERNATIVES)
async def test_forty_alternating_requests_cause_at_most_four_loads(real_servers, pair):
    def body(number):
        options = {**pair[number % 2], "num_predict": 4}
        prompt = f"Name the number after {number}."
        return {"model": options.pop("model"), "prompt": prompt, "options": options, "stream": number % 4 < 2}

    with servers.Ollama(slots=1, max_loaded_models=1) as ollama, servers.Headway(ollama.url) as headway:
        async with httpx.AsyncClient(base_url=headway.url, timeout=150, trust_env=False) as http:
            responses = await asyncio.gather(*(http.post("/api/generate", json=body(n)) for n in range(40)))
        assert {response.status_code for response in responses} == {200}
        assert 2 <= ollama.loads() <= 4


@pytest.mark.parametrize(
    ("asked", "loads", "loaded"),
    [([2938, 2933, 2990, 3001, 3050], 2, 3072), ([None, 2938, None, 2933], 1, 4096)],
    ids=["growing", "within the default"],
)
async def test_a_slightly_different_context_causes_no_load(real_servers, asked, loads, loaded):
    with servers.Ollama(slots=2, environment={"OLLAMA_CONTEXT_LENGTH": "4096"}) as ollama:
        async with running_proxy(ollama) as proxy:
            for tokens in asked:
                options = {"num_predict": 4} | ({"num_ctx": tokens} if tokens else {})
                body = {"model": "smol", "prompt": "Hi", "options": options}
                (await proxy.post(body, "/api/generate", timeout=150)).raise_for_status()
                await eventually(lambda: any(proxy.scheduler.variants("smol:latest").values()), 30)
            (runner,) = (await proxy.http.get("/api/ps")).json()["models"]
        assert (ollama.loads(), runner["context_length"]) == (loads, loaded)
