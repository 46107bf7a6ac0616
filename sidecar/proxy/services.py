"""What every request shares."""

import asyncio
from collections.abc import Callable

from sidecar.config import Settings
from sidecar.dispatcher import Dispatcher
from sidecar.fleet.fleet import Fleet
from sidecar.forecasting.batcher import ForecastBatcher
from sidecar.forecasting.forecaster import Forecaster
from sidecar.http.hosts import HostGuard
from sidecar.proxy.authentication import Authenticator
from sidecar.proxy.bodies import BodyBudget
from sidecar.proxy.classifier import Classifier
from sidecar.proxy.cors import Cors
from sidecar.proxy.record import Record
from sidecar.proxy.records import Records
from sidecar.proxy.retry import RetryBudget
from sidecar.proxy.tracking import Tracker
from sidecar.telemetry.monitor import Monitor


class Services:
    def __init__(
        self,
        settings: Settings,
        dispatcher: Dispatcher,
        fleet: Fleet,
        forecaster: Forecaster,
        monitor: Monitor,
    ) -> None:
        self.dispatcher = dispatcher
        self.fleet = fleet
        self.forecaster = forecaster
        self.monitor = monitor
        self.cors = Cors(fleet)
        self.batcher = ForecastBatcher(forecaster)
        self.budget = BodyBudget()
        self.retry_budget = RetryBudget()
        self.tracker = Tracker(dispatcher.scheduler)
        self.on_record: list[Callable[[Record], None]] = []
        self.records = Records(self.on_record)
        self.draining = False
        self.drained = asyncio.Event()
        self.shutting_down = False  # the time for draining has run out
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.host_guard = (
            HostGuard(settings.allowed_hosts) if settings.guards_hosts(settings.listen) else None
        )
        self.engine_sorts = any(each.priority != "none" for each in settings.backends)  # so it needs sizes
        self.authenticator = Authenticator(settings)
        self.classifier = Classifier(settings.rules, keyed=self.authenticator.keyed)
        self.budget.set_limits(settings.limits.max_body_bytes, settings.queue.max_bytes)
