"""What every request shares."""

import asyncio
from collections.abc import Callable

from sidecar.backends.fleet import Fleet
from sidecar.bursts import Bursts
from sidecar.config import Settings
from sidecar.dispatcher import Dispatcher
from sidecar.forecaster import Forecaster
from sidecar.http.hosts import HostGuard
from sidecar.relay.bodies import BodyBudget
from sidecar.relay.classifier import Classifier
from sidecar.relay.cors import Cors
from sidecar.relay.identity import Directory
from sidecar.relay.record import Record
from sidecar.relay.records import Records
from sidecar.relay.retries import RetryBudget
from sidecar.relay.tracking import Tracker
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
        self.bursts = Bursts(forecaster)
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
        self.directory = Directory(settings)
        self.classifier = Classifier(settings.rules, keyed=self.directory.keyed)
        self.budget.set_limits(settings.limits.max_body_bytes, settings.queue.max_bytes)
