"""Loads and unloads a LoRA adapter on every backend of its base model."""

import asyncio
from collections.abc import Sequence

from sidecar.fleet.adapters import Adapter
from sidecar.fleet.backend import Backend
from sidecar.http.messages import HttpError
from sidecar.protocols import Json
from sidecar.proxy.unqueued.answer import Answer
from sidecar.proxy.unqueued.call import Call

LOAD_PATHS = frozenset({"/v1/load_lora_adapter", "/load_lora_adapter"})
PATHS = LOAD_PATHS | {"/v1/unload_lora_adapter", "/unload_lora_adapter"}


async def change_adapter(call: Call, backends: Sequence[Backend]) -> None:
    request = await call.read()
    name, able = request.get("lora_name"), [each for each in backends if each.engine.loads_adapters]
    if not (able and isinstance(name, str)):
        return await call.forward(able or backends)  # the backend's own error says most
    async with call.fleet.adapters.lock:
        return await (_load if call.head.path in LOAD_PATHS else _unload)(call, name, request, able)


async def _load(call: Call, name: str, request: Json, able: list[Backend]) -> None:
    adapters, targets = call.fleet.adapters, _up(_of_base_model(name, request, able))
    known = adapters.wanted.get(name)
    if known and known.request == request and not request.get("load_inplace"):
        # A second try after a partial failure: an engine refuses an adapter that it has.
        targets = [each for each in targets if name not in each.engine.model_list.adapters] or targets
    answers = await _ask(call, targets, load=True)
    if loaded := [answer.backend for answer in answers if not answer.failure()]:
        bases = frozenset(base for each in loaded for base in each.engine.model_list.bases)
        adapters.remember(name, Adapter(request, bases))
        await call.fleet.check_now(loaded)
    call.conclude(answers, ". It will be offered again to those that lack it")


async def _unload(call: Call, name: str, request: Json, able: list[Backend]) -> None:
    holders = [each for each in able if name in each.engine.model_list.adapters]
    answers = await _ask(call, _up(holders or able), load=False)
    unloaded = [answer.backend for answer in answers if not answer.failure()]
    is_allowed = all(answer.status not in (401, 403) for answer in answers)
    if unloaded or (is_allowed and name in call.fleet.adapters.wanted):
        call.fleet.adapters.forget(
            name, [each for each in call.fleet.backends.values() if each not in unloaded]
        )
        await call.fleet.check_now(unloaded)
    call.conclude(answers, ". Those that still have it will be asked again")


async def _ask(call: Call, backends: list[Backend], *, load: bool) -> list[Answer]:
    return await asyncio.gather(
        *(call.ask(Answer(each), target=each.engine.adapter_path(load=load).encode()) for each in backends)
    )


def _up(backends: list[Backend]) -> list[Backend]:
    return [each for each in backends if each.is_up] or backends


def _of_base_model(name: str, request: Json, able: list[Backend]) -> list[Backend]:
    """The engines' own request does not name it, and a wrong model may well accept the adapter."""
    given = request.get("base_model")
    served = {base for each in able for base in each.engine.model_list.bases}
    wanted = given if isinstance(given, str) else name
    bases = {base for each in able if (base := each.engine.base_model(wanted))}
    if not bases and len(served) <= 1 and (given is None or not served):
        return able
    if not bases:
        cause = "the backends serve several models" if given is None else "no backend serves that model"
        raise HttpError(400, f'{cause}; set "base_model" to one of {", ".join(sorted(served))}')
    return [each for each in able if bases & each.engine.model_list.bases]
