"""Lists of models, merged across the fleet."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

import orjson

from sidecar.fleet.backend import Backend
from sidecar.http.messages import HttpError
from sidecar.protocols import Json
from sidecar.protocols.reading import as_json, json_object
from sidecar.proxy.unqueued.answer import Answer
from sidecar.proxy.unqueued.call import Call, cancel
from sidecar.proxy.unqueued.harmless import without_launch_settings

PATHS = frozenset({"/v1/models", "/models", "/api/tags", "/api/ps"})


async def merge(call: Call, backends: Sequence[Backend]) -> None:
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
    answers = [task.result() for task in tasks if task.done() and not task.cancelled()]
    listed = [(answer, listing) for answer in answers if (listing := _listing(answer))]
    if listed:
        merged = _merged([listing for _, listing in listed])
        shown = merged if call.caller.is_granted(call.head) else without_launch_settings(merged)
        call.respond(listed[0][0], orjson.dumps(shown))
    elif answers:
        call.respond(min(answers, key=lambda answer: answer.error is not None))
    else:
        raise HttpError(504, f"no backend listed its models within {timings.first_listing_s:g} s")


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
