"""What the replies of every API have in common."""

import abc
import itertools
import time
import uuid
from typing import Any, ClassVar

from policies.simulation.engine_model import EngineJob
from sidecar.tools.demo.answers import Answer

Json = dict[str, Any]


class Reply(abc.ABC):
    """Either `whole()`, or `opening()`, then `token()` for each token, then `closing()`."""

    stream_type: ClassVar[str] = "text/event-stream"
    streams_by_default: ClassVar[bool] = False
    sends_headers_at_once: ClassVar[bool] = False  # of a stream; otherwise they go with the first token

    def __init__(self, request: Json, answer: Answer, job: EngineJob) -> None:
        self._request = request
        self._answer = answer
        self._job = job
        self._model = request.get("model") or job.model
        self._id = uuid.uuid4().hex[:24]
        self._created = int(time.time())
        self._arrived_s = time.monotonic()
        self._frame_numbers = itertools.count()

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> bytes:
        return b""

    @abc.abstractmethod
    def token(self, text: str) -> bytes: ...

    @abc.abstractmethod
    def closing(self) -> bytes: ...

    @property
    def _finish_reason(self) -> str:
        return "length" if self._answer.cut_off else "stop"

    def _phases_s(self) -> tuple[float, float, float]:
        """How long the finished job waited, prefilled and decoded."""
        job = self._job
        assert job.started_s is not None and job.prefilled_s is not None and job.ended_s is not None
        return job.started_s - self._arrived_s, job.prefilled_s - job.started_s, job.ended_s - job.prefilled_s
