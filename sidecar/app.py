"""Puts the proxy together, starts it, and takes it down without cutting an answer."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

import httpx

from policies.scheduler import Scheduler
from sidecar.admin.api import create_app
from sidecar.admin.metrics import Metrics
from sidecar.admin.predictor import PredictorMetrics
from sidecar.asgi import serving
from sidecar.backends.backend import Backend
from sidecar.backends.engine import Unhealthy
from sidecar.backends.fleet import Fleet
from sidecar.config import ConfigError, Settings
from sidecar.config.plugins import policy_class
from sidecar.dispatcher import Dispatcher
from sidecar.forecaster import Forecaster
from sidecar.http.client import describe_failure
from sidecar.http.open_files import allow_many_connections
from sidecar.http.origin import join_address, listen_on
from sidecar.http.server import Server, ServerLimits
from sidecar.learning.learner import Learner
from sidecar.relay.bodies import BodyBudget
from sidecar.relay.handler import INSTANCE_PATH, Relay
from sidecar.relay.record import Record
from sidecar.relay.services import Services

log = logging.getLogger("headway")
Result = TypeVar("Result")

_SELF_CHECK_S = 1.0


class Headway:
    """The proxy, as an async context manager. Entering it raises ConfigError if it cannot start."""

    def __init__(self, settings: Settings, on_record: Callable[[Record], None] | None = None) -> None:
        self.settings = settings
        self._on_record = [on_record] if on_record else []

    async def __aenter__(self) -> Self:
        settings, timeouts = self.settings, self.settings.timeouts
        allow_many_connections()
        async with contextlib.AsyncExitStack() as stack:
            dispatcher = Dispatcher(Scheduler(policy_class(settings.policy)(settings.scheduler_rules())))
            stack.callback(dispatcher.close)
            data_socket = stack.enter_context(_listen("--listen", settings.listen))
            admin_socket = stack.enter_context(_listen("--admin-listen", settings.admin_listen))
            self.url, self.admin_url = _url_of(data_socket), _url_of(admin_socket)

            fleet = Fleet(settings, dispatcher)
            stack.push_async_callback(fleet.close)
            budget = BodyBudget(settings.limits.max_body_bytes, settings.queue.max_bytes)
            self.services = services = Services(
                dispatcher, fleet, Forecaster(settings), budget, self._on_record
            )
            metrics = Metrics(services)
            services.on_record.append(metrics.observe)
            self.learner = learner = await stack.enter_async_context(Learner(settings, services.forecaster))
            services.on_record.append(learner.observe)
            metrics.registry.register(PredictorMetrics(learner))

            relay = Relay(settings, services)
            limits = ServerLimits(
                settings.limits.max_header_bytes,
                timeouts.client_read_s,
                timeouts.client_write_s,
                timeouts.keep_alive_s,
            )
            self.server = Server(relay, limits)
            await self.server.start(data_socket)
            stack.push_async_callback(self._cut_off)
            await asyncio.gather(*(_refuse_loop(each, relay.instance_id) for each in fleet.backends.values()))
            await fleet.start()
            admin = create_app(settings, services, metrics, learner)
            await stack.enter_async_context(serving(admin, admin_socket))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    async def run_until_signal(self) -> None:
        """The first SIGTERM or SIGINT drains; a second stops waiting."""
        loop, signalled = asyncio.get_running_loop(), asyncio.Event()
        previous = {
            number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(signalled.set))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            await signalled.wait()
            signalled.clear()
            waits = [asyncio.create_task(self.drain()), asyncio.create_task(signalled.wait())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for task in waits:
                task.cancel()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    async def drain(self) -> None:
        self.services.draining = True
        log.info("draining", extra={"fields": {"requests": len(self.server.tasks)}})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.timeouts.drain_s):
                await self.server.drain()

    async def _cut_off(self) -> None:
        self.services.shutting_down = True
        await self.server.abort()


def run(main: Coroutine[Any, Any, Result]) -> Result:
    """`asyncio.run`, on uvloop where it exists."""
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)


def _listen(flag: str, address: str) -> socket.socket:
    try:
        return listen_on(address)
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {describe_failure(error)}; change {flag}") from None


def _url_of(listener: socket.socket) -> str:
    return f"http://{join_address(*listener.getsockname()[:2])}"


async def _refuse_loop(backend: Backend, instance_id: str) -> None:
    """Asking is the only test that sees through aliases, wildcard addresses and port forwarding."""
    with contextlib.suppress(httpx.HTTPError, Unhealthy, TimeoutError):
        async with asyncio.timeout(_SELF_CHECK_S):
            if (await backend.engine.get(INSTANCE_PATH)).get("id") == instance_id:
                raise ConfigError(
                    f"the backend {backend.settings.url} is this proxy itself; change --backend or --listen"
                )
