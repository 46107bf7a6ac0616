"""Lists of models, merged across the fleet."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus

import orjson

from sidecar.fleet.backend import Backend
from sidecar.http.messages import Headers, HttpError, RequestHead
from sidecar.protocols import Json
from sidecar.protocols.reading import as_json, json_object
from sidecar.proxy.unqueued.answer import Answer
from sidecar.proxy.unqueued.call import Call, cancel
from sidecar.proxy.unqueued.harmless import without_launch_settings

PATHS = frozenset({"/v1/models", "/models", "/api/tags", "/api/ps"})
CorsHeaders = Callable[[RequestHead], Awaitable[Headers]]  # for a response that no backend gave


async def merge(call: Call, backends: Sequence[Backend], cors_headers: CorsHeaders) -> None:
    """A server that the question might disturb is not asked, if we have its list."""
    remembered = {each: listing for each in backends if (listing := _remembered(call, each))}
    answers = await _ask(call, [each for each in backends if each not in remembered])
    fresh = [(answer, listing) for answer in answers if (listing := _listing(answer))]
    if fresh or remembered:
        merged = _merged([*(listing for _, listing in fresh), *remembered.values()])
        body = orjson.dumps(merged if call.caller.is_granted(call.head) else without_launch_settings(merged))
        if fresh:
            call.respond(fresh[0][0], body)
        else:
            call.exchange.respond(
                200, [(b"Content-Type", b"application/json"), *await cors_headers(call.head)], body
            )
    elif answers:
        call.respond(min(answers, key=lambda answer: answer.error is not None))
    else:
        raise HttpError(504, f"no backend listed its models within {call.fleet.timings.first_listing_s:g} s")


async def _ask(call: Call, backends: Sequence[Backend]) -> list[Answer]:
    """The answers that come in time."""
    if not backends:
        return []
    timings = call.fleet.timings
    tasks = [asyncio.create_task(call.ask(Answer(backend))) for backend in backends]
    try:
        async with asyncio.timeout(timings.first_listing_s) as deadline:
            for task in asyncio.as_completed(tasks):
                if _listing(await task):
                    deadline.reschedule(None)
                    break
        await asyncio.wait(tasks, timeout=timings.other_listings_s)
    except TimeoutError:
        pass
    finally:
        cancel(tasks)
    return [task.result() for task in tasks if task.done() and not task.cancelled()]


def _remembered(call: Call, backend: Backend) -> Json | None:
    if backend.may_be_asked or call.head.path != "/v1/models":
        return None
    return json_object(as_json(backend.engine.listing))  # a copy, since the merged list is edited


def _listing(answer: Answer) -> Json | None:
    listing = json_object(bytes(answer.body)) if answer.status == HTTPStatus.OK else None
    return listing if as_json(listing) else None  # orjson reads deeper nesting than it writes


def _merged(listings: list[Json]) -> Json:
    merged = dict(listings[0])
    for key, name_field in (("data", "id"), ("models", "name")):  # llama.cpp gives both lists
        entries: dict[str, object] = {}
        for listing in listings:
            for entry in each if isinstance(each := listing.get(key), list) else ():
                entries.setdefault(str(entry.get(name_field) if isinstance(entry, dict) else entry), entry)
        if entries:
            merged[key] = list(entries.values())
    return merged
