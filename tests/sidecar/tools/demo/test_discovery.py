import pytest

from policies.simulation.slot_engine import EngineSpec
from sidecar.tools.bench.endpoint import Endpoint
from sidecar.tools.bench.replay import warm_up
from sidecar.tools.bench.workload import Request
from sidecar.tools.demo.discovery import NoOllama, find_chat_model
from sidecar.tools.demo.server import SimulatedServer
from testbed.servers import Ollama


async def test_a_loaded_model_is_preferred():
    async with SimulatedServer(EngineSpec(slots_per_model=True), models=["a", "b"]) as server:
        assert await find_chat_model(server.url) == "a:latest"
        await warm_up(Endpoint(server.url, "b"), [Request(0, {})])
        assert await find_chat_model(server.url) == "b:latest"


async def test_an_ollama_without_models_is_no_use():
    async with SimulatedServer(EngineSpec(), models=[]) as server:
        with pytest.raises(NoOllama, match="has no chat model"):
            await find_chat_model(server.url)


async def test_real_ollamas_smaller_embedding_model_is_passed_over(real_servers):
    with Ollama() as ollama:
        assert await find_chat_model(ollama.url) in ("smol:latest", "smol-b:latest", "base:latest")
