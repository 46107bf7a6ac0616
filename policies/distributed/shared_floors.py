"""Classes' floors among several replicas, by the rule of `classes.Floors`.

Every replica hears what each job takes, and keeps the same balances. None knows when a class waits elsewhere,
so each counts what a class earns while it waits there, and the count that wins a turn is made known.
All is in seconds that other classes have taken.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from policies.bounded import Recent
from policies.job import Job, ServiceClass
from policies.queue_key import QueueKey


class FloorNews(NamedTuple):
    queue_key: QueueKey
    service_class: ServiceClass
    seconds: float  # the job's forecast size at its start, and how much more it took at its end
    on_floor: bool  # it passed a higher class
    earned_s: float | None  # by its class since the last turn; None at its end


@dataclass(slots=True)
class _Account:
    balance_s: float = 0.0  # after the last turn
    earned_s: float = 0.0  # since then, by waiting on this replica
    turn_s: float = -math.inf  # when that was, on its class's clock


class SharedFloors:
    def __init__(self) -> None:
        self._accounts: Recent[tuple[QueueKey, ServiceClass], _Account] = Recent()
        self._clocks_s = dict.fromkeys(ServiceClass, 0.0)  # of all model queues

    def earned_s(self, job: Job) -> float:
        return self._account(job.queue_key, job.service_class).earned_s

    def has_earned(self, job: Job, floor: float) -> bool:
        account = self._account(job.queue_key, job.service_class)
        return (account.balance_s + account.earned_s) * floor > job.size_s * (1 - floor)

    def hear(self, news: FloorNews, floor: float, waiting: Mapping[QueueKey, Sequence[ServiceClass]]) -> None:
        """`waiting` has the queues whose slots the job took, with their classes that could run a job here."""
        for other in set(ServiceClass) - {news.service_class}:
            self._clocks_s[other] += news.seconds
            earners = [queue_key for queue_key, classes in waiting.items() if other in classes]
            for queue_key in earners:
                account = self._accounts[queue_key, other] = self._account(queue_key, other)
                account.earned_s += news.seconds / len(earners)
        account, now_s = self._account(news.queue_key, news.service_class), self._clocks_s[news.service_class]
        if news.earned_s is not None:
            earned_s = min(news.earned_s, now_s - account.turn_s)  # two replicas may report one wait
            balance_s = account.balance_s + earned_s if news.on_floor else 0.0
            account = self._accounts[news.queue_key, news.service_class] = _Account(balance_s, turn_s=now_s)
        if news.on_floor and floor:
            account.balance_s -= news.seconds * (1 - floor) / floor

    def forget(self) -> None:
        self._accounts.clear()

    def _account(self, queue_key: QueueKey, service_class: ServiceClass) -> _Account:
        return self._accounts.get((queue_key, service_class)) or _Account()
