"""One soak, from starting the servers to the last check."""

import asyncio
import contextlib
import random
import time
from collections.abc import Mapping

import httpx
import uvloop

from testbed.servers import Headway
from testbed.soak import disturbances, script, vitals, watching
from testbed.soak.asks import draw_ask
from testbed.soak.client import Client
from testbed.soak.disturbances import MAX_SLOTS, Mock
from testbed.soak.ledger import Ledger

_BACKENDS = ("one", "two", "three")
_CLIENTS = {script.QUICK: 48, script.SLOW: 40}  # more than either has slots
_OVERTIME_S = 60.0
_SETTLING_S = 5.0
# Idle connections to the backends: one for each slot, and a few for probes and render checks.
_MAX_IDLE_DESCRIPTORS = len(_BACKENDS) * (len(_CLIENTS) * MAX_SLOTS + 8)


class Soak:
    def __init__(self, requests: int, seed: int) -> None:
        """The seed fixes what is drawn; the timing of the processes still differs from run to run."""
        self.ledger = Ledger()
        self.samples: list[vitals.Sample] = []
        self.took_s = self.proxy_cpu_s = 0.0
        self._requests, self._seed = requests, seed

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            mocks = {name: stack.enter_context(Mock()) for name in _BACKENDS}
            config = disturbances.draw_config(mocks, self._draw("first")) | {"policy": "fair"}
            headway = stack.enter_context(Headway(config=config))
            log = watching.LogReader(stack.enter_context((headway.folder / "log").open("rb")), self.ledger)
            metrics = uvloop.run(self._drive(headway, mocks, log))
            headway.stop()
            log.catch_up()
        self.ledger.close()
        if (counted := watching.settled(metrics)) != log.records:
            self.ledger.violated(f"the metrics count {counted} requests, and the log {log.records}")
        if (growth := vitals.growth(self.samples)) and not growth.is_flat:
            self.ledger.violated(f"the proxy keeps growing after warm-up: {growth}")

    def _draw(self, purpose: str) -> random.Random:
        return random.Random(f"{self._seed} {purpose}")

    async def _drive(self, headway: Headway, mocks: Mapping[str, Mock], log: watching.LogReader) -> str:
        """Returns the metrics at rest."""
        ledger, process, began_s = self.ledger, headway.processes()[0], time.monotonic()
        async with httpx.AsyncClient(base_url=headway.admin_url, timeout=60, trust_env=False) as admin:
            async with asyncio.TaskGroup() as group:
                loops = (
                    watching.take_samples(process, ledger, self.samples),
                    log.follow(),
                    watching.view_dashboard(admin, ledger),
                    watching.scrape(admin, ledger),
                    disturbances.kill_backends(mocks, ledger, self._draw("kills")),
                    disturbances.reload(headway, mocks, self._draw("reloads")),
                )
                tasks = list(map(group.create_task, loops))
                await self._send_all(headway)
                for task in tasks:
                    task.cancel()
            self.took_s, self.proxy_cpu_s = time.monotonic() - began_s, sum(process.cpu_times()[:2])
            metrics = await self._metrics_at_rest(admin)
        if (kept := process.num_fds() - self.samples[0].descriptors) > _MAX_IDLE_DESCRIPTORS:
            ledger.violated(f"with every client gone, the proxy has {kept} more descriptors than at first")
        return metrics

    async def _send_all(self, headway: Headway) -> None:
        lookups = httpx.AsyncClient(base_url=headway.url, timeout=60, trust_env=False)
        async with lookups, asyncio.TaskGroup() as group:
            for model, count in _CLIENTS.items():
                draw = self._draw(model)
                for _ in range(count):
                    group.create_task(self._keep_asking(Client(headway.port, lookups), model, draw))

    async def _keep_asking(self, client: Client, model: str, draw: random.Random) -> None:
        """A short run goes on with the slow model until each kind of event has happened."""
        ledger = self.ledger
        while ledger.sent < self._requests:
            await self._ask(client, model, draw)
        until_s = time.monotonic() + _OVERTIME_S
        while model == script.SLOW and ledger.yet_to_happen() and time.monotonic() < until_s:
            await self._ask(client, model, draw)
        client.close()

    async def _ask(self, client: Client, model: str, draw: random.Random) -> None:
        ask, sent_s = draw_ask(self.ledger.next_number(), model, draw), time.monotonic()
        reply = await client.send(ask)
        self.ledger.received(ask, reply, sent_s, time.monotonic())
        if reply.status == 429:
            await asyncio.sleep(0.05)

    async def _metrics_at_rest(self, admin: httpx.AsyncClient) -> str:
        until_s = time.monotonic() + _SETTLING_S
        while True:
            await asyncio.sleep(0.2)
            metrics = (await admin.get("/metrics")).raise_for_status().text
            if not (held := watching.still_held(metrics)):
                return metrics
            if time.monotonic() > until_s:
                self.ledger.violated(f"with every client gone, the proxy still holds {held}")
                return metrics
