"""A backend's response, held instead of forwarded."""

from dataclasses import dataclass, field
from http import HTTPStatus

from sidecar.fleet.backend import Backend
from sidecar.http.messages import ResponseHead
from sidecar.http.upstream import UpstreamConnection, UpstreamError
from sidecar.protocols.reading import json_object, section

_MAX_ANSWER_BYTES = 2**24
_MAX_REASON_CHARS = 300


@dataclass(slots=True)
class Answer:
    backend: Backend
    last_line_only: bool = False  # of a stream of progress reports
    head: ResponseHead | None = None
    body: bytearray = field(default_factory=bytearray)
    error: UpstreamError | None = None

    @property
    def status(self) -> int:
        return self.error.status if self.error else self.head.status if self.head else 0

    def failure(self) -> str | None:
        """Ollama reports a late error in its stream's last line, under status 200."""
        if self.error:
            return f"{self.backend.name} {self.error}"
        report = json_object(bytes(self.body)) or json_object(bytes(_last_line(self.body))) or {}
        if self.status < HTTPStatus.MULTIPLE_CHOICES and not report.get("error"):
            return None
        reasons = (section(report, "error").get("message"), *map(report.get, ("error", "error_message")))
        reason = next((f" ({each[:_MAX_REASON_CHARS]})" for each in reasons if isinstance(each, str)), "")
        return f"{self.backend.name} answered {self.status}{reason}"

    def on_head(self, head: ResponseHead) -> None:
        self.head = head

    def on_body(self, data: bytes) -> None:
        self.body += data
        if self.last_line_only:
            del self.body[: self.body.rstrip().rfind(b"\n") + 1]
        if len(self.body) > _MAX_ANSWER_BYTES:
            raise UpstreamError(f"sent an answer larger than {_MAX_ANSWER_BYTES} bytes")

    def on_connection(self, connection: UpstreamConnection | None) -> None:
        pass

    def on_lull(self) -> None:
        pass


def _last_line(data: bytearray) -> bytearray:
    return data.rstrip().rpartition(b"\n")[2]
