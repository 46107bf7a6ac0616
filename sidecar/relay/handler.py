"""The data port's front door: sends each request to the queue, straight through, or to our own routes."""

import secrets

import orjson

from sidecar.config import Settings
from sidecar.dialects import Purpose, route_of
from sidecar.http.exchange import Exchange
from sidecar.http.hosts import HostGuard
from sidecar.http.messages import HttpError
from sidecar.http.upstream import Unreachable, UpstreamError
from sidecar.relay.errors import send_error
from sidecar.relay.passthrough import pass_through
from sidecar.relay.request import QueuedRequest
from sidecar.relay.services import Services

INSTANCE_PATH = "/headway/instance"


class Relay:
    def __init__(self, settings: Settings, services: Services) -> None:
        self.instance_id = secrets.token_hex(8)
        self._services = services
        self._guard = HostGuard(settings.allowed_hosts) if settings.guards_hosts(settings.listen) else None

    async def serve(self, exchange: Exchange) -> None:
        head = exchange.head
        if self._guard and not self._guard.admits(head.text(b"host")):
            raise HttpError(403, "this Host is not allowed; add it to allowed_hosts")
        if head.path.startswith("/headway/"):
            return self._serve_own(exchange)
        dialect, purpose = route_of(head.method, head.path)
        if purpose is Purpose.WORK:
            return await QueuedRequest(self._services, exchange, dialect).run()
        backend = self._services.fleet.default_backend()
        try:
            return await pass_through(exchange, backend)
        except UpstreamError as error:
            if isinstance(error, Unreachable):  # a quiet download says nothing of the models' health
                self._services.fleet.report_failure(backend, error)
            raise HttpError(error.status, f"{backend.name} {error}") from None

    def refuse(self, exchange: Exchange, error: HttpError) -> None:
        send_error(exchange, error)

    def _serve_own(self, exchange: Exchange) -> None:
        if exchange.head.path != INSTANCE_PATH:
            raise HttpError(404, "no such route")
        exchange.respond(
            200, [(b"Content-Type", b"application/json")], orjson.dumps({"id": self.instance_id})
        )
