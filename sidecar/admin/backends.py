"""The fleet on the admin port: how each backend is, and draining one."""

from fastapi import APIRouter, HTTPException

from policies.endpoints.capacity import Condition
from sidecar.admin.description import problems
from sidecar.admin.journal import Journal
from sidecar.admin.views import BackendView
from sidecar.fleet.backend import Backend
from sidecar.proxy.services import Services

_UNKNOWN = "no backend has this name"


def backend_routes(services: Services, journal: Journal) -> APIRouter:
    router, fleet = APIRouter(prefix="/api/v1/backends", tags=["backends"]), services.fleet

    def set_drained(name: str, drained: bool) -> BackendView:
        if (backend := fleet.backends.get(name)) is None:
            raise HTTPException(404, f"{_UNKNOWN}; there are: {', '.join(fleet.backends) or 'none'}")
        if backend.leaving and not drained:
            raise HTTPException(409, f"{name} is no longer listed; list it again to keep it")
        fleet.set_drained(backend, drained)
        return backend_view(services, journal, backend)

    @router.get("")
    async def backends() -> dict[str, list[BackendView]]:
        """How each backend is, under the key `backends`."""
        return {"backends": [backend_view(services, journal, each) for each in fleet.backends.values()]}

    @router.post("/{name}/drain", responses=problems({404: _UNKNOWN}))
    async def drain(name: str) -> BackendView:
        """It finishes what it has, and gets only what can run nowhere else."""
        return set_drained(name, True)

    @router.post("/{name}/undrain", responses=problems({404: _UNKNOWN, 409: "It is no longer listed"}))
    async def undrain(name: str) -> BackendView:
        """It takes requests again."""
        return set_drained(name, False)

    return router


def backend_view(services: Services, journal: Journal, backend: Backend) -> BackendView:
    scheduler, track = services.dispatcher.scheduler, services.monitor.tracks.get(backend.name)
    endpoint = scheduler.pool.endpoints[backend.name]
    return {
        "name": backend.name,
        "kind": backend.engine.kind if backend.detected else None,
        "role": endpoint.capacity.role,
        "healthy": backend.problem is None,
        "problem": backend.problem,
        "draining": backend.draining,
        "leaving": backend.leaving,
        "idle": scheduler.is_idle(backend.name),
        "slots": services.fleet.slots(backend),
        "running": endpoint.running_count,
        "models": backend.models(),
        "load": backend.load,
        "metrics_problem": backend.metrics_problem,
        "gpus": list(track.snapshot.readings) if track else [],
        "gpus_problem": track.snapshot.problem if track else None,
        "condition": track.condition if track else Condition(),
        "recent_means": track.means if track else {},
        "splits": journal.splits.get(backend.name, {}),
    }
