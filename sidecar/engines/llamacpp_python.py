"""llama-cpp-python's server, which runs one request at a time under a lock.

By default it ends a stream as soon as another request wants that lock, and /v1/models wants it. Even
while we send it nothing, it may be streaming to another client. So probes keep to routes that take no lock.
"""

import dataclasses

import httpx

from policies.endpoints.capacity import Capacity
from sidecar.engines.base import Engine
from sidecar.protocols.reading import Json, section

_ONLY_BY_POST = "/extras/tokenize/count"


class LlamaCppPython(Engine):
    kind = "llama-cpp-python"
    newest_checked = "0.3.16"
    listing_interrupts = True
    stops_when_left = False

    async def recognises(self) -> bool:
        # Other servers are spared /openapi.json, which FastAPI builds on its event loop.
        has_route = (await self.http.get(_ONLY_BY_POST)).status_code == httpx.codes.METHOD_NOT_ALLOWED
        return has_route and "llama.cpp Python" in str((await self._about()).get("title"))

    async def refresh(self) -> None:
        self.version = self.version or str((await self._about()).get("version", ""))
        await self.get(_ONLY_BY_POST)

    def capacity(self) -> Capacity:
        return dataclasses.replace(super().capacity(), slots=self.fixed_slots or 1, adaptive=False)

    def forget(self) -> None:
        super().forget()
        self.version, self.listing = "", None

    async def _about(self) -> Json:
        return section(await self.get("/openapi.json"), "info")
