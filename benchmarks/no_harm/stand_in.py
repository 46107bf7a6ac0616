"""A simulated backend in a process of its own, so that one side's load cannot slow the other's."""

import asyncio
import pickle
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import httpx

from benchmarks.no_harm import hosted
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.slot_engine import EngineSpec
from sidecar.tools.demo.embedded import serving
from sidecar.tools.demo.server import MODEL, SimulatedServer
from testbed import servers

Spec: TypeAlias = EngineSpec | BatchingSpec | hosted.HostedSpec

CHECKOUT = Path(__file__).parents[2]
_TICK_S = 0.2  # between writes to a stream, which saves CPU. The first and last tokens are on time.
_SETTINGS = "settings.pickle"


class StandIn(servers.Server):
    def __init__(self, spec: Spec, models: Sequence[str] = (MODEL,)) -> None:
        super().__init__({"PYTHONPATH": str(CHECKOUT)})
        self._settings = (spec, models, self.port)

    def _prepare_folder(self) -> None:
        (self.folder / _SETTINGS).write_bytes(pickle.dumps(self._settings))

    def _command(self) -> list[str]:
        return [sys.executable, "-m", __name__]

    def _is_ready(self, client: httpx.Client) -> bool:
        return client.get(self.url).status_code in (200, 404)


async def _serve(spec: Spec, models: Sequence[str], port: int) -> None:
    if isinstance(spec, hosted.HostedSpec):
        app = hosted.create_app(spec, models[0], _TICK_S)
    else:
        app = SimulatedServer(spec, models, tick_s=_TICK_S).app
    async with serving(app, socket.create_server(("127.0.0.1", port))):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(*pickle.loads(Path(_SETTINGS).read_bytes())))
