"""What every request shares."""

from collections.abc import Callable
from dataclasses import dataclass

from sidecar.backends.fleet import Fleet
from sidecar.dispatcher import Dispatcher
from sidecar.forecaster import Forecaster
from sidecar.relay.bodies import BodyBudget
from sidecar.relay.record import Record


@dataclass(slots=True)
class Services:
    dispatcher: Dispatcher
    fleet: Fleet
    forecaster: Forecaster
    budget: BodyBudget
    on_record: list[Callable[[Record], None]]
    draining: bool = False
    shutting_down: bool = False  # the time for draining has run out
