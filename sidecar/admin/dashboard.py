"""The dashboard's parts, put together and set to watch the proxy."""

from sidecar.admin.benefit import Benefit
from sidecar.admin.journal import Journal
from sidecar.admin.live import Broadcast
from sidecar.admin.policy import PolicySwitch
from sidecar.admin.snapshots import Snapshots
from sidecar.forecasting.learning.learner import Learner
from sidecar.proxy.services import Services


class Dashboard:
    def __init__(self, instance: str, services: Services, learner: Learner) -> None:
        self.journal = Journal(services)
        self.policy = PolicySwitch(services)
        self.benefit = Benefit(services)
        self.snapshots = Snapshots(instance, services, self.journal, self.policy, learner)
        self.broadcast = Broadcast(self.snapshots, self.benefit.view)
        services.dispatcher.observer = self.journal
        services.on_record += [self.journal.observe, self.benefit.observe]
