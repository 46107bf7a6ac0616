"""The data port's front door: sends each request to the queue, straight through, or to our own routes."""

import contextlib
import re
from collections.abc import Awaitable

import orjson

from sidecar.config import Settings
from sidecar.fleet.fleet import Fleet
from sidecar.fleet.membership import INSTANCE_PATH
from sidecar.http.exchange import Exchange
from sidecar.http.hosts import HostGuard
from sidecar.http.messages import HttpError
from sidecar.protocols import Purpose, Route, route_of
from sidecar.proxy.authentication import Authenticator
from sidecar.proxy.bodies import BodyBudget
from sidecar.proxy.cors import Cors
from sidecar.proxy.drain import Drain
from sidecar.proxy.errors import send_error
from sidecar.proxy.holders import holders_of
from sidecar.proxy.repeats import may_run_twice
from sidecar.proxy.runner import Runner
from sidecar.proxy.tracking import Tracker
from sidecar.proxy.unqueued import routing
from sidecar.proxy.unqueued.call import Call
from sidecar.telemetry.monitor import Monitor
from sidecar.telemetry.snapshot import GPUS_PATH

_REQUESTS_PATH = "/headway/requests/"
# A backend would find another route than we do: engines cut a path at `#`, llama.cpp decodes `%uXXXX`, and
# a pattern's `$` overlooks a last newline.
_AMBIGUOUS_PATH = re.compile(rb"[^?]*(?:#|%[u01])")
_HASH, _PERCENT = b"#%"


class Handler:
    def __init__(
        self,
        instance_id: str,
        runner: Runner,
        fleet: Fleet,
        authenticator: Authenticator,
        budget: BodyBudget,
        cors: Cors,
        tracker: Tracker,
        monitor: Monitor,
        drain: Drain,
    ) -> None:
        self._instance_id = instance_id
        self._runner = runner
        self._fleet = fleet
        self._authenticator = authenticator
        self._budget = budget
        self._cors = cors
        self._tracker = tracker
        self._monitor = monitor
        self._drain = drain

    def configure(self, settings: Settings) -> None:
        self._retries = settings.retries
        self._host_guard = (
            HostGuard(settings.allowed_hosts) if settings.guards_hosts(settings.listen) else None
        )

    def serve(self, exchange: Exchange) -> Awaitable[None]:
        return self._serve_a_page(exchange) if b"origin" in exchange.head.fields else self._serve(exchange)

    def refuse(self, exchange: Exchange, error: HttpError) -> None:
        send_error(exchange, error, self._cors.headers(exchange.head))

    async def _serve_a_page(self, exchange: Exchange) -> None:
        try:
            await self._serve(exchange)
        except HttpError:
            await self._cors.refresh(exchange.head)
            raise

    def _serve(self, exchange: Exchange) -> Awaitable[None]:
        head = exchange.head
        if self._drain.begun:  # so that its client connects to another replica before this one closes
            exchange.keep_alive = False
        if self._host_guard and not self._host_guard.admits(head.text(b"host")):
            raise HttpError(403, "this Host is not allowed; add it to allowed_hosts")
        if head.path.startswith("/headway/"):
            return self._answer(exchange)
        if (_HASH in head.target or _PERCENT in head.target) and _AMBIGUOUS_PATH.match(head.target):
            raise HttpError(400, "a path may not hold #, %u or a control character")
        if b"websocket" in head.fields.get(b"upgrade", b"").lower():  # on which clients fall back at once
            raise HttpError(426, "WebSocket is not served, since it would bypass the queue; use HTTP")
        route = route_of(head.method, head.path)
        if route.purpose is Purpose.WORK:
            return self._runner.run(exchange, route)
        caller = self._authenticator.admit(head, exchange.peer, route)
        holders = holders_of(self._authenticator, caller, exchange.peer)
        again = may_run_twice(self._retries, head, route, {})
        call = Call(exchange, caller, holders, self._fleet, self._budget, may_run_twice=again)
        return self._pass_through(call, route)

    async def _pass_through(self, call: Call, route: Route) -> None:
        try:
            with call.sheddable() if route.for_tenants else contextlib.nullcontext():
                await routing.answer(call, route, self._cors.fresh_headers)
        finally:
            call.release()
        if call.head.is_preflight and call.response:
            self._cors.note(call.head, call.response)
        if route.purpose is Purpose.MANAGEMENT:
            for backend in call.reached:
                self._fleet.check_soon(backend)

    async def _answer(self, exchange: Exchange) -> None:
        answer = orjson.dumps(self._own_answer(exchange))
        exchange.respond(200, [(b"Content-Type", b"application/json")], answer)

    def _own_answer(self, exchange: Exchange) -> dict[str, object]:
        head = exchange.head
        if head.path == INSTANCE_PATH:
            return {"id": self._instance_id}
        is_route = head.path == GPUS_PATH or head.path.startswith(_REQUESTS_PATH)
        if head.method not in (b"GET", b"HEAD") or not is_route:
            raise HttpError(404, "no such route")
        owner = self._authenticator.identify(head, exchange.peer).owner
        if head.path == GPUS_PATH:
            return self._monitor.published()
        found = self._tracker.look_up(owner, head.path.removeprefix(_REQUESTS_PATH))
        if found is None:
            raise HttpError(404, "you have no waiting or running request with this id")
        return found
