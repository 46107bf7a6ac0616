"""Puts the proxy together, starts it, and takes it down without cutting an answer."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Self, TypeVar

from gpu_probe.kernels import open_kernels
from policies.distributed.sharing import SharedScheduler
from policies.scheduler import Scheduler
from sidecar import footprint
from sidecar.admin.api import create_app
from sidecar.admin.cluster import Overview
from sidecar.admin.dashboard import Dashboard
from sidecar.admin.gpus import GpuMetrics
from sidecar.admin.metrics import Metrics
from sidecar.admin.predictor import PredictorMetrics
from sidecar.config import ConfigError, Settings
from sidecar.config.observing import in_force
from sidecar.config.plugins import make_policy
from sidecar.connections import ConnectionLimit
from sidecar.dispatcher import Dispatcher
from sidecar.fleet.backend import tls_context
from sidecar.fleet.fleet import Fleet
from sidecar.forecasting.forecaster import Forecaster
from sidecar.forecasting.learning.learner import Learner
from sidecar.http.asgi import serving
from sidecar.http.client import describe_failure
from sidecar.http.open_files import allow_many_connections, share_out
from sidecar.http.origin import join_address, listen_on
from sidecar.http.server import Server, ServerLimits
from sidecar.proxy.handler import Handler
from sidecar.proxy.holders import identify_holders
from sidecar.proxy.record import Record
from sidecar.proxy.services import Services
from sidecar.telemetry.monitor import Monitor

if TYPE_CHECKING:
    from sidecar.cluster.coordinator import Coordinator

log = logging.getLogger("headway")
Result = TypeVar("Result")

_RELOADED = (
    *("admin_token", "allowed_hosts", "backends", "slots", "limits", "timeouts"),
    *("policy", "queue", "classes", "preempt", "pausing", "routing", "retries", "disaggregation"),
    *("tenants", "other_tenants", "anonymous", "identity", "rules", "observe_only"),
)


class Headway:
    """The proxy, as an async context manager. Entering it raises ConfigError if it cannot start."""

    def __init__(self, settings: Settings, on_record: Callable[[Record], None] | None = None) -> None:
        self.settings = in_force(settings)
        self._on_record = [on_record] if on_record else []

    async def __aenter__(self) -> Self:
        settings = self.settings
        max_files = allow_many_connections()
        async with contextlib.AsyncExitStack() as stack:
            policy = make_policy(settings.policy, settings.scheduler_config())
            dispatcher = Dispatcher(scheduler := (SharedScheduler if settings.redis else Scheduler)(policy))
            stack.callback(dispatcher.close)
            data_socket = stack.enter_context(_listen("--listen", settings.listen))
            admin_socket = stack.enter_context(_listen("--admin-listen", settings.admin_listen))
            self.url, self.admin_url = _url_of(data_socket), _url_of(admin_socket)

            fleet = Fleet(settings, dispatcher)
            stack.push_async_callback(fleet.close)
            await fleet.membership.assemble()
            forecaster = Forecaster(settings)
            forecaster.kernels = kernels = await asyncio.to_thread(open_kernels, settings.gpu == "on")
            monitor = Monitor(
                fleet.backends, dispatcher.report_conditions, kernels, use_nvml=settings.gpu != "off"
            )
            await stack.enter_async_context(monitor)
            self.services = services = Services(settings, dispatcher, fleet, forecaster, monitor)
            metrics = Metrics(services)
            self.learner = learner = await stack.enter_async_context(Learner(settings, services.forecaster))
            services.on_record += [*self._on_record, metrics.observe, learner.observe]
            metrics.registry.register(PredictorMetrics(learner))
            metrics.registry.register(GpuMetrics(monitor))

            relay = Handler(services)
            self.cluster: Coordinator | None = None
            if settings.redis and isinstance(scheduler, SharedScheduler):
                # Redis's client is slow to import.
                from sidecar.cluster import coordinator
                from sidecar.cluster.link import Link

                link = Link(settings.redis.get_secret_value(), settings.redis_prefix, relay.instance_id)
                self.cluster = coordinator.Coordinator(link, dispatcher, scheduler, fleet.backends)
                await stack.enter_async_context(self.cluster)
            overview = Overview(relay.instance_id, services, self.cluster)
            stack.push_async_callback(overview.close)
            metrics.registry.register(overview)
            self.dashboard = dashboard = Dashboard(relay.instance_id, services, learner)
            data_room, admin_room = share_out(max_files, lambda: scheduler.waiting_count)
            crowd = ConnectionLimit(
                data_room, lambda head, peer: identify_holders(services.authenticator, head, peer)
            )
            self.server = Server(relay, _server_limits(settings), crowd)
            await self.server.start(data_socket)
            stack.push_async_callback(self._cut_off)
            await fleet.membership.start(relay.instance_id)
            with footprint.hidden("pydantic.v1"):
                admin = create_app(services, metrics, learner, dashboard, overview)
            await stack.enter_async_context(serving(admin, admin_socket, ConnectionLimit(admin_room)))
            stack.callback(dashboard.broadcast.close)  # first, or the admin port would wait for its streams
            stack.callback(services.drained.set)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    def reconfigure(self, settings: Settings) -> None:
        """Drops no request. Those waiting keep their tenant, class and terms, and are ordered afresh."""
        kept = {name: getattr(self.settings, name) for name in _fixed_at_start(self.settings, settings)}
        settings = in_force(settings.model_copy(update=kept))
        for name, backend in settings.named_backends().items():
            tls_context(name, backend)  # a bad ca_file must refuse the reload before anything changes
        if kept:
            log.warning(f"a restart is needed to change {', '.join(kept)}")
        self.dashboard.policy.reload(settings)
        self.settings = settings
        self.services.configure(settings)
        self.services.fleet.membership.configure(settings)
        self.server.limits = _server_limits(settings)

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
        if linger_s := self.settings.timeouts.linger_s:
            await asyncio.sleep(linger_s)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.timeouts.drain_s):
                await self.server.drain()
        self.services.drained.set()

    async def _cut_off(self) -> None:
        self.services.shutting_down = True
        await self.server.abort()
        self.services.records.flush()


def run(main: Coroutine[Any, Any, Result]) -> Result:
    """`asyncio.run`, on uvloop where it exists."""
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)


def _server_limits(settings: Settings) -> ServerLimits:
    timeouts = settings.timeouts
    return ServerLimits(
        settings.limits.max_header_bytes,
        timeouts.client_read_s,
        timeouts.client_write_s,
        timeouts.keep_alive_s,
    )


def _fixed_at_start(old: Settings, new: Settings) -> list[str]:
    """The settings that differ, and that a running proxy cannot change."""
    return [
        name
        for name in Settings.model_fields
        if name not in _RELOADED and getattr(old, name) != getattr(new, name)
    ]


def _listen(flag: str, address: str) -> socket.socket:
    try:
        return listen_on(address)
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {describe_failure(error)}; change {flag}") from None


def _url_of(listener: socket.socket) -> str:
    return f"http://{join_address(*listener.getsockname()[:2])}"
