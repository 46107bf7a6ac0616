"""What is particular to one kind of server. The base class is any server with an OpenAI API."""

from typing import Any

import httpx

from policies.placement import Capacity
from sidecar.dialects import Work

# Nothing says how many requests such a server batches. Too few would starve it, so this is vLLM's default.
UNKNOWN_SLOTS = 256


class Unhealthy(Exception):
    """The message continues "the backend ..."."""


class Engine:
    kind = "openai"

    def __init__(self, http: httpx.AsyncClient, slots: int | None) -> None:
        self.http = http
        self.fixed_slots = slots
        self.version = ""
        self.loaded: frozenset[str] = frozenset()  # by an engine that loads models on demand

    async def recognises(self) -> bool:
        return True

    async def refresh(self) -> None:
        """Checks health and reads what the server reports. Raises Unhealthy or httpx.HTTPError."""
        await self.get("/v1/models")

    def capacity(self) -> Capacity:
        return Capacity(self.fixed_slots or UNKNOWN_SLOTS)

    def known_slots(self) -> int:
        return self.capacity().slots

    def lane(self, work: Work) -> str:
        """Requests that compete for the same slots share a lane."""
        return ""

    def forget(self) -> None:
        """The server went away, and may come back set up differently."""

    async def get(self, path: str) -> dict[str, Any]:
        """The JSON object at `path`, or an empty one: a server that refuses us is still up."""
        response = await self.http.get(path)
        if response.is_server_error and response.status_code != httpx.codes.NOT_IMPLEMENTED:
            raise Unhealthy(f"answers {response.status_code}")
        try:
            body = response.json() if response.is_success else None
        except ValueError:
            return {}
        return body if isinstance(body, dict) else {}
