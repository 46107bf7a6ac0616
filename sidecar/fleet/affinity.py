"""Which backend holds a piece of state, such as a stored response or an uploaded blob, and for whom."""

import weakref
from collections.abc import Mapping

from policies.bounded import Recent
from sidecar.fleet.backend import Backend

_MAX_KEYS = 100_000
_MAX_KEY_CHARS = 256


class Affinity:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._entries: Recent[str, tuple[weakref.ref[Backend], str]] = Recent(_MAX_KEYS)

    def remember(self, key: str, backend: str, owner: str = "") -> None:
        if len(key) <= _MAX_KEY_CHARS and backend in self._backends:
            self._entries[key] = weakref.ref(self._backends[backend]), owner

    def find(self, key: str) -> Backend | None:
        """None if the key is unknown, or its backend has left the fleet, even if another has its name."""
        holder = self._entries[key][0]() if key in self._entries else None
        return holder if holder and self._backends.get(holder.name) is holder else None

    def owner_of(self, key: str) -> str:
        return self._entries[key][1] if self.find(key) else ""
