"""llama-server, which reports its slots."""

from policies.placement import Capacity
from sidecar.backends.engine import UNKNOWN_SLOTS, Engine
from sidecar.dialects.reading import positive_count


class LlamaCpp(Engine):
    kind = "llama.cpp"
    reported_slots: int | None = None  # it keeps them from us when it wants an API key

    async def recognises(self) -> bool:
        return (await self.http.get("/health")).headers.get("server") == "llama.cpp" or (
            "total_slots" in await self.get("/props")
        )

    async def refresh(self) -> None:
        props = await self.get("/props")
        self.reported_slots = positive_count(props.get("total_slots"))
        self.version = str(props.get("build_info", ""))

    def capacity(self) -> Capacity:
        return Capacity(self.fixed_slots or self.reported_slots or UNKNOWN_SLOTS)
