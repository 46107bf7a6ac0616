"""Finds the backend that holds an object which a request names, and keeps it from other tenants."""

import asyncio
import contextlib
from collections.abc import Sequence
from http import HTTPStatus

from sidecar.fleet.backend import Backend
from sidecar.http.messages import HttpError
from sidecar.protocols.objects import RUNNING, Reference
from sidecar.protocols.reading import json_object, section
from sidecar.proxy.isolation import OWNER_FIELD
from sidecar.proxy.unqueued.answer import Answer
from sidecar.proxy.unqueued.call import Call, cancel

_SEARCH_S = 5.0
_CANNOT_SAY = frozenset({429, 500, 502, 503, 504})


async def backend_holding(call: Call, named: Sequence[Reference]) -> Backend | None:
    """None if no backend is known to hold any of them. Raises HttpError."""
    backends = [await _locate(call, each) for each in named]
    return next(filter(None, backends), None)


async def _locate(call: Call, reference: Reference) -> Backend | None:
    affinity, caller = call.fleet.affinity, call.caller
    matters = caller.keyed or len(call.fleet.backends) > 1
    if matters and reference.collection != RUNNING and not affinity.find(reference.key):
        all_answered = await _search(call, reference)
        if not (all_answered or caller.admin or affinity.find(reference.key)):
            raise HttpError(503, "a backend that may hold the object with this id did not answer", _SEARCH_S)
    if not caller.may_reach(affinity.owner_of(reference.key)):
        raise HttpError(404, "no object with this id was found")
    return affinity.find(reference.key)


async def _search(call: Call, reference: Reference) -> bool:
    """For one made through another replica, or before a restart. False if a backend could not say."""
    backends = [each for each in call.fleet.backends.values() if each.is_up]
    tasks = [asyncio.create_task(call.ask(Answer(each), b"GET", reference.target)) for each in backends]
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SEARCH_S):
                for task in asyncio.as_completed(tasks):
                    if (found := await task).status == HTTPStatus.OK:
                        owner = section(json_object(bytes(found.body)) or {}, "metadata").get(OWNER_FIELD)
                        call.fleet.affinity.remember(reference.key, found.backend.name, str(owner or ""))
                        return True
            return bool(tasks) and not any(task.result().status in _CANNOT_SAY for task in tasks)
    finally:
        cancel(tasks)
    return False
