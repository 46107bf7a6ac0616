"""The LoRA adapters that were loaded through the proxy, for backends that join or restart later."""

import asyncio
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from sidecar.fleet.backend import Backend
from sidecar.http.client import describe_failure
from sidecar.protocols import Json

log = logging.getLogger("headway")

_CALL_TIMEOUT_S = 120.0


@dataclass(frozen=True, slots=True)
class Adapter:
    request: Json  # the body that loaded it
    bases: frozenset[str]


class Adapters:
    def __init__(self, on_change: Callable[[Backend], None]) -> None:
        self.wanted: dict[str, Adapter] = {}
        self.lock = asyncio.Lock()  # held to load or unload, so that a late load cannot undo an unload
        self._on_change = on_change
        self._owed_unloads: weakref.WeakKeyDictionary[Backend, set[str]] = weakref.WeakKeyDictionary()
        self._retry_at_s: weakref.WeakKeyDictionary[Backend, dict[str, float]] = weakref.WeakKeyDictionary()
        self._tasks: dict[Backend, asyncio.Task[None]] = {}

    def remember(self, name: str, adapter: Adapter) -> None:
        self.wanted[name] = adapter
        for names in self._owed_unloads.values():
            names.discard(name)

    def forget(self, name: str, still_on: list[Backend]) -> None:
        self.wanted.pop(name, None)
        for backend in still_on:
            self._owed_unloads.setdefault(backend, set()).add(name)

    def follow(self, backend: Backend) -> None:
        """Called after each probe, which lists the adapters that the backend has."""
        if backend not in self._tasks and self._due(backend):
            self._tasks[backend] = task = asyncio.create_task(self._mend(backend))
            task.add_done_callback(lambda _: self._tasks.pop(backend))

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _due(self, backend: Backend) -> list[str]:
        if not (backend.is_up and backend.engine.loads_adapters) or backend.leaving:
            return []
        model_list, now_s = backend.engine.model_list, asyncio.get_running_loop().time()
        wrong = {name for name, each in self.wanted.items() if each.bases & model_list.bases}
        wrong -= model_list.adapters
        if owed := self._owed_unloads.get(backend):
            owed &= model_list.adapters
            wrong |= owed
        tried = self._retry_at_s.get(backend, {})
        self._retry_at_s[backend] = tried = {name: at_s for name, at_s in tried.items() if name in wrong}
        return [name for name in wrong if now_s >= tried.get(name, 0.0)]

    async def _mend(self, backend: Backend) -> None:
        async with self.lock:
            for name in self._due(backend):
                adapter = self.wanted.get(name)
                problem = await _call(backend, name, adapter)
                tried, verb = self._retry_at_s[backend], "load" if adapter else "unload"
                extra = {"fields": {"backend": backend.name, "adapter": name}}
                if problem is None:
                    log.info(f"{backend.name} has {verb}ed a LoRA adapter", extra=extra)
                elif name not in tried:
                    log.warning(f"{backend.name} did not {verb} a LoRA adapter: {problem}", extra=extra)
                tried[name] = asyncio.get_running_loop().time() + backend.timings.adapter_retry_s
        self._on_change(backend)


async def _call(backend: Backend, name: str, adapter: Adapter | None) -> str | None:
    """Loads the adapter, or with None unloads it. Returns what went wrong."""
    try:
        response = await backend.http.post(
            backend.engine.adapter_path(load=adapter is not None),
            json=adapter.request if adapter else {"lora_name": name},
            timeout=_CALL_TIMEOUT_S,
        )
    except httpx.HTTPError as error:
        return describe_failure(error)
    return None if response.is_success else f"it answered {response.status_code}"
