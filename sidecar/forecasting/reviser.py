"""Keeps waiting requests' forecasts up with calibration, so that a newcomer gains nothing by being newer."""

import itertools
import math
from collections import OrderedDict

from policies import events
from policies.job import Job, Phase
from sidecar.dispatcher import Dispatcher
from sidecar.forecasting.forecaster import recalibrated
from sidecar.record import Estimate, Record

_INTERVAL_S, _MAX_JOBS = 0.1, 128  # about a millisecond's work, so a long queue is revised in turns
_SAME_LENGTH = 0.1


class ForecastReviser:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._waiting: OrderedDict[Job, Estimate] = OrderedDict()  # the longest unrevised first
        self._next_s = -math.inf

    def watch(self, job: Job, estimate: Estimate) -> None:
        self._waiting[job] = estimate

    def observe(self, record: Record) -> None:
        """Call after the learner has seen the record."""
        self._waiting.pop(record.job, None)
        if not self._waiting or record.ended_s < self._next_s:
            return
        self._next_s = record.ended_s + _INTERVAL_S
        for job, estimate in list(itertools.islice(self._waiting.items(), _MAX_JOBS)):
            if job.state.phase is not Phase.WAITING:
                del self._waiting[job]
                continue
            self._waiting.move_to_end(job)
            length = recalibrated(estimate)
            if not math.isclose(length.mean, job.length.mean, rel_tol=_SAME_LENGTH):
                job.length = length
                self._dispatcher.send(events.Resize(job))
