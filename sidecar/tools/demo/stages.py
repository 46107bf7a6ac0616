"""What the demo runs on: a local Ollama, the simulated engine, or a simulated fleet."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from policies.endpoints.capacity import Role
from policies.simulation.batching_engine import BatchingEngine, BatchingSpec
from policies.simulation.slot_engine import EngineSpec
from sidecar.config import BackendSettings
from sidecar.telemetry.snapshot import GPUS_PATH
from sidecar.tools.demo import traffic
from sidecar.tools.demo.discovery import NoOllama, find_chat_model
from sidecar.tools.demo.gpu import SimulatedGpu
from sidecar.tools.demo.narration import Narrator
from sidecar.tools.demo.server import MODEL, SimulatedServer

_ENGINE = EngineSpec(
    slots=2, prefill_tokens_per_s=4000, decode_tokens_per_s=110, slots_per_model=True, prompt_cache=True
)
_FLEET_ENGINE = BatchingSpec(kv_tokens=20_000).scaled(0.35)
_DECODER_SLOTS = 4
_ROLES = {"sim-a": Role.DECODE, "sim-b": Role.DECODE, "sim-c": Role.DECODE, "sim-prefill": Role.PREFILL}
_HOT_BACKEND = "sim-c"
_FIRST_COOL_S, _HOT_S, _COOL_S = 5.0, 20.0, 40.0
_TICK_S = 0.05  # tokens come a few at a time, which saves most of the demo's CPU


@dataclass(frozen=True, slots=True)
class Stage:
    backends: list[BackendSettings]
    model: str
    api: str
    load: traffic.Load
    description: str


@contextlib.asynccontextmanager
async def one_backend(local: BackendSettings | None) -> AsyncIterator[Stage]:
    """`local`, if that is an Ollama with a chat model; otherwise the simulated engine."""
    reason = "as asked"
    if local:
        try:
            model = await find_chat_model(local.url)
        except NoOllama as missing:
            reason = f"since {missing}"
        else:
            yield Stage([local], model, "ollama", traffic.LAPTOP, f"Ollama at {local.url}")
            return
    async with SimulatedServer(_ENGINE, tick_s=_TICK_S) as server:
        backend = BackendSettings(url=server.url, name="simulated", slots=_ENGINE.slots)
        description = f"simulated engine at {server.url}, {reason}"
        yield Stage([backend], MODEL, "ollama", traffic.ONE_ENGINE, description)


@contextlib.asynccontextmanager
async def fleet(narrator: Narrator) -> AsyncIterator[Stage]:
    async with contextlib.AsyncExitStack() as stack:
        backends = []
        for name, role in _ROLES.items():
            server = SimulatedServer(_FLEET_ENGINE, tick_s=_TICK_S)
            assert isinstance(server.engine.model, BatchingEngine)
            gpu = SimulatedGpu(server.engine.model)
            server.app.add_route(GPUS_PATH, gpu.publish)
            await stack.enter_async_context(server)
            backends.append(
                BackendSettings(
                    url=server.url,
                    name=name,
                    role=role,
                    slots=_DECODER_SLOTS if role is Role.DECODE else "auto",
                )
            )
            if name == _HOT_BACKEND:
                stack.callback(asyncio.create_task(_overheat(gpu, narrator)).cancel)
        description = f"simulated vLLM servers with simulated GPUs: {', '.join(_ROLES)}"
        yield Stage(backends, MODEL, "openai", traffic.FLEET, description)


async def _overheat(gpu: SimulatedGpu, narrator: Narrator) -> None:
    await asyncio.sleep(_FIRST_COOL_S)
    while True:
        gpu.throttle(True)
        narrator.say("throttle", f"the simulated GPU of {_HOT_BACKEND} throttles for {_HOT_S:g} s")
        await asyncio.sleep(_HOT_S)
        gpu.throttle(False)
        await asyncio.sleep(_COOL_S)
