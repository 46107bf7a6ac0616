"""One request on the admin port: explaining it, cancelling it, and promoting it."""

import asyncio
import logging
import math

from fastapi import APIRouter, HTTPException

from policies import events
from policies.job import Job, Phase, WaitReason
from sidecar.admin.description import problems
from sidecar.admin.explaining import Story, why_placed, why_waited, why_waiting_now
from sidecar.admin.journal import Journal
from sidecar.admin.rows import live_row, named
from sidecar.admin.runs import why_held
from sidecar.admin.views import Done, Explanation
from sidecar.dispatcher import Dispatcher
from sidecar.proxy.tracking import InFlight, Tracker

log = logging.getLogger("headway")

_MAX_RANKED = 1000
_UNKNOWN = "no request in flight, or lately finished, has this key or id"
_AMBIGUOUS = "several requests have this id; use a key"


def request_routes(dispatcher: Dispatcher, tracker: Tracker, journal: Journal) -> APIRouter:
    router = APIRouter(prefix="/api/v1/requests", tags=["requests"])
    in_flight, scheduler = tracker.in_flight, dispatcher.view

    def key_of(name: str) -> str:
        if name in in_flight or name in journal.settled:
            return name
        keys = [key for key, each in in_flight.items() if each.job.id == name] or [
            key for key, (row, _) in journal.settled.items() if row["id"] == name
        ]
        if not keys:
            raise HTTPException(404, _UNKNOWN)
        if len(keys) > 1:
            raise HTTPException(409, f"{_AMBIGUOUS}, such as {', '.join(keys[-5:])}")
        return keys[0]

    def unfinished(name: str) -> InFlight:
        found = in_flight.get(key_of(name))
        if found is None or found.job.state.phase is Phase.DONE:
            raise HTTPException(409, "this request has already ended")
        return found

    @router.get("/{key:path}", responses=problems({404: _UNKNOWN, 409: _AMBIGUOUS}))
    async def explain(key: str) -> Explanation:
        """Why a request waited, and why it went where it did. An id does for a key if it is unambiguous."""
        if (key := key_of(key)) in journal.settled:
            row, story = journal.settled[key]
            return {
                "key": key,
                "id": row["id"],
                "tenant": row["tenant"],
                "tenant_name": row["tenant_name"],
                "class": row["class"],
                "model": row["model"],
                "state": "done",
                "live": None,
                "finished": row,
                "why_waited": why_waited(story, journal.starts),
                "why_placed": why_placed(story),
            }
        job, now_s = in_flight[key].job, asyncio.get_running_loop().time()
        position, wait_s, holds, present = None, math.inf, None, []
        if job.state.phase is not Phase.RUNNING:
            places = (place for each, *place in scheduler.waiting(now_s, _MAX_RANKED) if each is job)
            if place := next(places, None):
                position, wait_s = int(place[0]), place[1]
        if job.state.phase is Phase.WAITING:
            present = why_waiting_now(position, holds := scheduler.wait_reasons_now(job))
            if WaitReason.CACHE_FULL in holds:
                present.append(why_held(job, scheduler))
            if not scheduler.has_backend_for(job):
                present.append("Every backend that could run it is draining.")
        live, story = live_row(job, now_s, position, wait_s), Story.of(job, now_s)
        return {
            **named(job),
            "state": live["state"],
            "live": live,
            "finished": None,
            "why_waited": present + why_waited(story, journal.starts, holds),
            "why_placed": why_placed(story),
        }

    @router.post(
        "/{key:path}/cancel", responses=problems({404: _UNKNOWN, 409: f"It has ended, or {_AMBIGUOUS}"})
    )
    async def cancel(key: str) -> Done:
        """Ends a waiting, running or paused request, and frees its backend.

        Its client gets 410, or an error frame if its stream has begun.
        """
        job, cancel_it = unfinished(key)
        if not cancel_it():
            raise HTTPException(409, "this request is already ending")
        return _done("cancelled", job, "Cancelled.")

    @router.post(
        "/{key:path}/promote",
        responses=problems({404: _UNKNOWN, 409: f"It is not waiting, or {_AMBIGUOUS}"}),
    )
    async def promote(key: str) -> Done:
        """Puts a waiting request before all that are not promoted, whatever its class or its tenant's debt.

        Its tenant's limit on running requests still holds, and a paused answer that is due goes on first.
        """
        job = unfinished(key).job
        if job.state.phase is not Phase.WAITING:
            raise HTTPException(409, f"this request is {job.state.phase}; only a waiting one can be promoted")
        limited = WaitReason.TENANT_LIMIT in scheduler.wait_reasons_now(job)
        dispatcher.send(events.Promote(job))
        but = ", but it must wait until its tenant is under its limit of running requests" if limited else ""
        return _done("promoted", job, f"Promoted{but}.")

    return router


def _done(action: str, job: Job, message: str) -> Done:
    fields = named(job)
    del fields["tenant_name"]  # it may be a person's
    log.info(f"a request was {action}, by the admin API", extra={"fields": fields})
    return {**named(job), "message": message}
