"""Makes of a stream the reply that its engine would have sent unstreamed."""

from abc import ABC, abstractmethod
from http import HTTPStatus

from sidecar.protocols.continuations.events import EventFormat, reports_an_error
from sidecar.protocols.reading import Json, section


class Assembly(ABC):
    def __init__(self, event_format: EventFormat) -> None:
        self.is_whole = True  # no frame was unreadable
        self._format = event_format
        self._error: Json | None = None

    def add(self, frames: bytes) -> None:
        for frame in self._format.split(frames):
            if (event := self._format.decode(frame)) is None:
                self.is_whole &= b"{" not in frame
            elif reports_an_error(event):
                self._error = event
            else:
                self._add(event)

    def result(self) -> tuple[int, Json]:
        """The status and the body."""
        if (error := self._error) is None:
            return HTTPStatus.OK, self._reply()
        if "error" not in error:
            error = {"error": error}
        stated = error.pop("status", None) or section(error, "error").get("code")
        statuses = (each for each in HTTPStatus if each == stated and each >= HTTPStatus.BAD_REQUEST)
        return next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR), error

    @abstractmethod
    def _add(self, event: Json) -> None: ...

    @abstractmethod
    def _reply(self) -> Json: ...


class Joined:
    """Folds deltas into one object. The strings under `keys` are joined, and other values replaced."""

    def __init__(self, *keys: str) -> None:
        self._parts: dict[str, list[str]] = {key: [] for key in keys}
        self._rest: Json = {}

    def add(self, delta: Json) -> None:
        for key, value in delta.items():
            if key in self._parts and isinstance(value, str):
                self._parts[key].append(value)
            elif value is not None or key not in self._rest:
                self._rest[key] = value

    def whole(self) -> Json:
        return self._rest | {key: "".join(parts) for key, parts in self._parts.items() if parts}
