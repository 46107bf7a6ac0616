"""Finds the backends that can answer a request that does not queue."""

import asyncio
from collections.abc import Callable
from urllib.parse import parse_qs

from sidecar.fleet.backend import Backend
from sidecar.protocols import Json, Route
from sidecar.protocols.objects import references
from sidecar.protocols.reading import json_object, section
from sidecar.protocols.routes import STEERING_PATH
from sidecar.proxy.unqueued import harmless, listings, lora
from sidecar.proxy.unqueued.answer import Answer
from sidecar.proxy.unqueued.broadcast import broadcast
from sidecar.proxy.unqueued.call import Call
from sidecar.proxy.unqueued.objects import backend_holding

_BLOBS, _MODELS = "/api/blobs/", "/v1/models/"
_UPLOADS = "(uploads)"  # one backend for all blobs, since a model is created from several
_ON_EVERY_HOLDER = frozenset({"/api/delete", "/api/copy", "/api/create"})
_NAMES_A_MODEL = frozenset({"/api/push", "/api/pull", "/models/load", "/models/unload", *_ON_EVERY_HOLDER})
_MODEL_FIELDS = {"/api/copy": ("source",), "/api/create": ("from",)}


async def answer(call: Call, route: Route, cors_headers: listings.CorsHeaders) -> None:
    method, path = call.head.method, call.head.path
    backends = call.fleet.by_preference()
    if method == b"POST" and path in lora.PATHS:
        return await lora.change_adapter(call, backends)
    backends = _those(backends, lambda each: each.engine.own_api == route.codec.name)
    if method == b"OPTIONS":
        return await call.forward(backends)
    several, restricted = len(backends) > 1, not call.caller.is_granted(call.head)
    names_a_model = route.takes_json or (path in _NAMES_A_MODEL and method in (b"POST", b"DELETE"))
    reads_body = names_a_model and (several or call.caller.keyed)
    body = await call.read(call.caller.isolation(path, route)) if reads_body else {}
    if backend := await backend_holding(call, references(method, path, body)):
        return await call.forward([backend])
    if restricted and path in (harmless.PROPS_PATH, *listings.PATHS):
        harmless.disarm_query(call.head)
    if method == b"GET" and path in listings.PATHS and (several or restricted):
        staying = _those(backends, lambda each: not each.leaving)
        return await listings.merge(call, _those(staying, lambda each: each.is_up), cors_headers)
    if several and path.startswith(_BLOBS):
        return await call.forward([_upload_backend(call, backends)])
    if several and names_a_model:
        return await _about_a_model(call, body, backends)
    in_query = parse_qs(call.head.target.partition(b"?")[2].decode(errors="replace")).get("model", [""])[0]
    if model := path.removeprefix(_MODELS) if path.startswith(_MODELS) else in_query:
        backends = _those(backends, lambda each: each.engine.has_model(model))
    if restricted and path == harmless.PROPS_PATH:
        return await harmless.show_props(call, backends)
    return await call.forward(backends)


async def _about_a_model(call: Call, body: Json, backends: list[Backend]) -> None:
    path = call.head.path
    if path == STEERING_PATH:
        return await _steer(call, _those(backends, lambda each: each.is_up))
    if path == "/api/pull":
        return await broadcast(call, _those(backends, lambda each: each.is_up and not each.leaving))
    if path == "/api/create" and (
        digests := [*section(body, "files").values(), *section(body, "adapters").values()]
    ):
        holder = call.fleet.affinity.find(_BLOBS + str(digests[0]))
        return await call.forward([holder or _upload_backend(call, backends)])
    names = (body.get(field) for field in _MODEL_FIELDS.get(path, ("model", "name")))
    model = next((name for name in names if name and isinstance(name, str)), "")
    holders = [each for each in backends if each.engine.has_model(model)]
    if holders and path in _ON_EVERY_HOLDER:
        return await broadcast(call, holders)
    return await call.forward(holders or backends)


def _upload_backend(call: Call, backends: list[Backend]) -> Backend:
    affinity, path = call.fleet.affinity, call.head.path
    holder = affinity.find(_UPLOADS)
    if holder is None or not holder.is_up:
        holder = backends[0]
    affinity.remember(_UPLOADS, holder.name)
    if path.startswith(_BLOBS):
        affinity.remember(path, holder.name)
    return holder


async def _steer(call: Call, backends: list[Backend]) -> None:
    """For an answer that another replica started. Only the backend that runs it will obey."""
    answers = await asyncio.gather(*(call.ask(Answer(each)) for each in backends))
    obeyed = (each for each in answers if (json_object(bytes(each.body)) or {}).get("success"))
    call.respond(next(obeyed, answers[0]))


def _those(backends: list[Backend], suits: Callable[[Backend], bool]) -> list[Backend]:
    """All of them if none suits, so that the client gets a backend's own word on it."""
    return [each for each in backends if suits(each)] or backends
