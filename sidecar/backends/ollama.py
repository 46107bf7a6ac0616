"""Ollama: slots belong to each loaded model, and it does not say how many there are."""

import re
from typing import Any

import httpx
import orjson

from policies.placement import Capacity
from sidecar.backends.engine import UNKNOWN_SLOTS, Engine
from sidecar.dialects import Work

CLOUD_LANE = "(cloud)"
_DEFAULT_NAMESPACE = re.compile(r"^(?:[^/]+/)?library/")


class Ollama(Engine):
    kind = "ollama"

    def __init__(self, http: httpx.AsyncClient, slots: int | None) -> None:
        super().__init__(http, slots)
        self.found_slots: dict[str, int] = {}  # by lane
        self.installed: set[str] = set()
        self._remote: set[str] = set()

    async def recognises(self) -> bool:
        # llama.cpp imitates /api/tags, but has no /api/version.
        return "version" in await self.get("/api/version")

    async def refresh(self) -> None:
        self.version = self.version or str((await self.get("/api/version")).get("version", ""))
        installed = await self._models("/api/tags")
        self.installed = set(installed)
        self._remote = {name for name, entry in installed.items() if entry.get("remote_host")}
        self.loaded = frozenset(await self._models("/api/ps"))

    def capacity(self) -> Capacity:
        lane_slots = {**({} if self.fixed_slots else self.found_slots), CLOUD_LANE: UNKNOWN_SLOTS}
        return Capacity(
            self.fixed_slots or 1,
            per_lane=True,
            lane_slots=lane_slots,
            installed=frozenset(self.installed - self._remote),
        )

    def known_slots(self) -> int:
        return self.fixed_slots or max(self.found_slots.values(), default=1)

    def lane(self, work: Work) -> str:
        name = full_name(work.prompt.model)
        if name in self._remote or name.endswith((":cloud", "-cloud")):
            return CLOUD_LANE
        return f"{name} {work.runner_options}" if work.runner_options else name

    def forget(self) -> None:
        self.found_slots.clear()
        self.loaded = frozenset()
        self.version = ""

    async def generate_one_token(self, lane: str) -> bool:
        """Uses the lane's own runner options, or Ollama would load the model again."""
        name, _, options = lane.partition(" ")
        body = {"model": name, "prompt": "Hi", "raw": True, "stream": False}
        body["options"] = {**orjson.loads(options or "{}"), "num_predict": 1}
        return (await self.http.post("/api/generate", json=body, timeout=None)).is_success

    async def _models(self, path: str) -> dict[str, dict[str, Any]]:
        entries = (await self.get(path)).get("models")
        return {
            full_name(str(entry.get("name", ""))): entry
            for entry in (entries if isinstance(entries, list) else ())
            if isinstance(entry, dict)
        }


def full_name(model: str) -> str:
    """One spelling for each model. A real name has no space, which separates it from a lane's options."""
    name = _DEFAULT_NAMESPACE.sub("", model.lower().replace(" ", "_"))
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
