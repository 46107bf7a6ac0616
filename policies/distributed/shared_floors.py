"""Keeps the classes' floor accounts alike on several replicas.

Every replica hears what each job takes. None knows when a class waits elsewhere, so each counts the seconds
that other classes take while it waits there, and the count that wins a turn is made known.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from policies.bounded import Recent
from policies.classes import FloorAccount, split_among_others
from policies.job import Job, ServiceClass
from policies.queue_key import QueueKey


class FloorNews(NamedTuple):
    """Replicas send one another these fields, in this order."""

    queue_key: QueueKey
    service_class: ServiceClass
    seconds: float  # the job's forecast size at its start, and how much more it took at its end
    passed: bool  # a higher class
    waited_s: float | None  # by its class since the last turn; None at its end


@dataclass(slots=True)
class _SharedAccount(FloorAccount):
    waited_s: float = 0.0  # on this replica, since the last turn; the balance does not have it yet
    turn_s: float = -math.inf  # when that was, on its class's clock


class SharedFloors:
    def __init__(self) -> None:
        self.accounts: Recent[tuple[QueueKey, ServiceClass], _SharedAccount] = Recent()
        self._clocks_s = dict.fromkeys(ServiceClass, 0.0)  # of all model queues

    def waited_s(self, job: Job) -> float:
        account = self.accounts.get((job.queue_key, job.service_class))
        return account.waited_s if account else 0.0

    def has_earned(self, job: Job, floor: float) -> bool:
        account = self.accounts.get((job.queue_key, job.service_class))
        if not (account and floor):  # a balance outlives the reload that takes its floor away
            return False
        (so_far := replace(account)).earn(account.waited_s, floor)
        return so_far.covers(job.size_s)

    def hear(self, news: FloorNews, floor: float, waiting: Mapping[QueueKey, Sequence[ServiceClass]]) -> None:
        """`waiting` has the queues that competed with the job, and their classes that could run one here."""
        for other in set(ServiceClass) - {news.service_class}:
            self._clocks_s[other] += news.seconds
        for queue_key, other, share_s in split_among_others(news.service_class, news.seconds, waiting):
            self._account(queue_key, other).waited_s += share_s
        if news.waited_s is not None:
            account, now_s = self._account(*news[:2]), self._clocks_s[news.service_class]
            waited_s = min(news.waited_s, now_s - account.turn_s)  # two replicas may report one wait
            account.earn(waited_s, floor)
            account.started(news.seconds, passed=news.passed)
            account.waited_s, account.turn_s = 0.0, now_s
        elif ended := self.accounts.get(news[:2]):
            ended.corrected(news.seconds, passed=news.passed)

    def _account(self, queue_key: QueueKey, service_class: ServiceClass) -> _SharedAccount:
        key = queue_key, service_class
        self.accounts[key] = account = self.accounts.get(key) or _SharedAccount()
        return account
