"""The simulated engine as a server on a loopback port."""

import socket
from collections.abc import Sequence
from typing import Self

from policies.simulation.batching_engine import BatchingEngine, BatchingSpec
from policies.simulation.engine_model import EngineModel
from policies.simulation.slot_engine import EngineSpec, SlotEngine
from sidecar.tools.demo import ollama_routes, vllm_routes
from sidecar.tools.demo.embedded import serving
from sidecar.tools.demo.live_engine import FINEST_TICK_S, LiveEngine

MODEL = "simulated"


class SimulatedServer:
    """`async with SimulatedServer(EngineSpec(slots=4)) as server:` serves at `server.url`.

    It poses as Ollama, or as vLLM if given a `BatchingSpec`; `models` are then names for its one model.
    A stream is written to at most once in `tick_s`, and at its end.
    Leaving the block drops the open connections, as a crash would.
    """

    url: str
    engine: LiveEngine[EngineModel]

    def __init__(
        self,
        spec: EngineSpec | BatchingSpec,
        models: Sequence[str] = (MODEL,),
        port: int = 0,
        tick_s: float = FINEST_TICK_S,
    ) -> None:
        if isinstance(spec, BatchingSpec):
            self.engine = batching = LiveEngine(BatchingEngine(spec), tick_s)
            self.app = vllm_routes.create_app(batching, models)
        else:
            self.engine = slotted = LiveEngine(SlotEngine(spec), tick_s)
            self.app = ollama_routes.create_app(slotted, models)
        self._port = port

    async def __aenter__(self) -> Self:
        listener = socket.create_server(("127.0.0.1", self._port))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._serving = serving(self.app, listener)
        await self._serving.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._serving.__aexit__(None, None, None)
