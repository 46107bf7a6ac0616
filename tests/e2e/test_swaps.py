"""On a real Ollama with room for one model, alternating requests do not alternate loads."""

import asyncio

import httpx
import pytest

from testbed import servers

ALTERNATIVES = {
    "models": ({"model": "smol"}, {"model": "smol-b"}),
    "num_ctx": ({"model": "smol", "num_ctx": 1024}, {"model": "smol", "num_ctx": 2048}),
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
