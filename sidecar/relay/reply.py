"""The client's side of a queued request: whole frames, metered on the way, with our headers added."""

import asyncio
from collections.abc import Callable

from policies.job import Outcome
from sidecar.dialects import Dialect, Ending
from sidecar.dialects.meter import MAX_FRAME_BYTES, FrameTooLarge, Framing, Meter, framing_of
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError, ResponseHead
from sidecar.http.upstream import UpstreamError
from sidecar.relay.errors import send_error, signed
from sidecar.relay.passthrough import Pipe

_OURS = frozenset(
    {b"x-request-id", b"x-headway-queue-ms", b"x-headway-backend", b"x-headway-predicted-tokens"}
)


class Reply(Pipe):
    def __init__(self, exchange: Exchange, dialect: Dialect, own_headers: Callable[[], Headers]) -> None:
        super().__init__(exchange)
        self.meter: Meter | None = None
        self.first_frame_s: float | None = None
        self._dialect = dialect
        self._own_headers = own_headers

    def produced_tokens(self, now_s: float) -> float:
        return self.meter.frames if self.meter else 0

    def on_head(self, head: ResponseHead) -> None:
        fields = head.fields
        sized = b"content-length" in fields
        readable = not sized and head.status == 200 and b"content-encoding" not in fields
        self.meter = Meter(
            self._dialect, framing_of(fields.get(b"content-type", b"")) if readable else Framing.NONE
        )
        headers = head.end_to_end(_OURS) + self._own_headers()
        if self.meter.streams and b"x-accel-buffering" not in fields:
            headers.append((b"X-Accel-Buffering", b"no"))
        self.exchange.start(head.status, head.reason, headers, sized=sized)

    def on_body(self, data: bytes) -> None:
        assert self.meter
        try:
            self.exchange.write(self.meter.feed(data))
        except FrameTooLarge:
            raise UpstreamError(f"sent a frame larger than {MAX_FRAME_BYTES} bytes") from None
        if self.first_frame_s is None and self.meter.frames:
            self.first_frame_s = asyncio.get_running_loop().time()

    def finish(self) -> Outcome:
        """The backend's response has ended in good order. Raises UpstreamError if its answer had not."""
        assert self.meter
        rest = self.meter.flush()
        ending = self.meter.ending()
        if ending is Ending.MISSING:
            raise UpstreamError("ended its stream before the answer was finished")
        self.exchange.write(rest)
        self.exchange.end()
        failed = ending is Ending.ERROR or (self.exchange.status or 0) >= 400
        return Outcome.BACKEND_ERROR if failed else Outcome.COMPLETED

    def outcome_on_leaving(self) -> Outcome:
        """Clients hang up as soon as they read a stream's last frame, often before the response ends."""
        ending = self.meter.ending() if self.meter and self.meter.streams else None
        if ending is Ending.COMPLETE:
            return Outcome.COMPLETED
        return Outcome.BACKEND_ERROR if ending is Ending.ERROR else Outcome.CANCELLED

    def fail(self, error: HttpError) -> None:
        """Half an unstreamed body can hold no error, so it is left open, and the connection is cut."""
        if self.exchange.status is None:
            send_error(self.exchange, error, self._own_headers())
        elif self.meter and self.meter.streams and not self.exchange.ended:
            self.exchange.write(self.meter.error_frame(error.status, signed(error.message)))
            self.exchange.end()
