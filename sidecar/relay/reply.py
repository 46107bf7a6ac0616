"""The client's side of a queued request: whole frames, metered on the way, with our headers added."""

import asyncio
from collections.abc import Callable

from policies.job import Job, Outcome
from sidecar.dialects import Dialect, Ending
from sidecar.dialects.meter import MAX_FRAME_BYTES, FrameTooLarge, Framing, Meter, framing_of
from sidecar.dialects.splice import Splice
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError, ResponseHead
from sidecar.http.upstream import UpstreamError
from sidecar.relay.errors import send_error, signed
from sidecar.relay.passthrough import Pipe
from sidecar.relay.tally import Tally, tally_of

_OURS = frozenset(
    {b"x-request-id", b"x-headway-queue-ms", b"x-headway-backend", b"x-headway-predicted-tokens"}
)
_UNBUFFERED = (b"X-Accel-Buffering", b"no")
_MAX_REFUSAL_BYTES = 2048


class Interrupted(Exception):
    """We ended an attempt, for another request's sake."""


class Reply(Pipe):
    """Outlives an attempt. A leg is the part of the answer that one attempt brings."""

    def __init__(self, exchange: Exchange, dialect: Dialect, own_headers: Callable[[], Headers]) -> None:
        super().__init__(exchange)
        self.meter: Meter | None = None
        self.first_frame_s: float | None = None
        self._dialect = dialect
        self._own_headers = own_headers
        self._ping_interval_s = 0.0
        self._ping_timer: asyncio.TimerHandle | None = None
        self._refusal: bytearray | None = None  # the body of a backend's error that came after our 200
        self._in_stream = False
        self._backend_status = 0
        self._worked = False
        self.splice: Splice | None = None  # set if the answer might be paused
        self.leg_first_frame_s: float | None = None
        self._later_leg: Meter | None = None  # cuts a resumed leg into frames, for the splice to mend
        self._frames_came: asyncio.Future[None] | None = None

    async def next_frames(self) -> None:
        self._frames_came = asyncio.get_running_loop().create_future()
        await self._frames_came

    def interrupt(self) -> bool:
        """Makes the attempt raise Interrupted. False if it has already ended."""
        return self.connection is not None and self.connection.interrupt(Interrupted())

    def begin_leg(self) -> None:
        self.leg_first_frame_s = None
        if self.meter:
            self.meter.drop_partial_frame()
            if self._ping_interval_s:
                self.ping_every(self._ping_interval_s)

    def ping_every(self, interval_s: float) -> None:
        """Keeps a waiting or paused SSE stream from falling silent, until the backend's first bytes."""

        def ping() -> None:
            if self.exchange.status is None:
                headers = [(b"Content-Type", b"text/event-stream"), _UNBUFFERED, *self._own_headers()]
                self.exchange.start(200, b"OK", headers, sized=False)
                self._in_stream = True
            self.exchange.write(b": waiting\n\n")
            self.exchange.flush()
            self.ping_every(interval_s)

        self._ping_interval_s = interval_s
        self._ping_timer = asyncio.get_running_loop().call_later(interval_s, ping)

    def stop_pinging(self) -> None:
        if self._ping_timer:
            self._ping_timer.cancel()
            self._ping_timer = None

    def on_head(self, head: ResponseHead) -> None:
        fields = head.fields
        sized = b"content-length" in fields
        readable = not sized and head.status == 200 and b"content-encoding" not in fields
        meter = Meter(
            self._dialect, framing_of(fields.get(b"content-type", b"")) if readable else Framing.NONE
        )
        if self.meter:
            self._later_leg = meter
        else:
            self.meter, self._worked = meter, head.status < 400
        self._backend_status = head.status
        self.stop_pinging()
        if self.exchange.status is not None:
            self._refusal = None if meter.streams else bytearray()
            return
        headers = head.end_to_end(_OURS) + self._own_headers()
        self._in_stream = meter.streams
        if not self._in_stream:
            self.splice = None
        elif b"x-accel-buffering" not in fields:
            headers.append(_UNBUFFERED)
        self.exchange.start(head.status, head.reason, headers, sized=sized)

    def on_body(self, data: bytes) -> None:
        assert self.meter
        if self._refusal is not None:
            self._refusal += data[: _MAX_REFUSAL_BYTES - len(self._refusal)]
            return
        try:
            if self._later_leg and self.splice:
                data = self.splice.mend(self._later_leg.feed(data))
            whole = self.meter.feed(data) if data else data
        except FrameTooLarge:
            raise UpstreamError(f"sent a frame larger than {MAX_FRAME_BYTES} bytes") from None
        self.exchange.write(whole)
        if not (whole and self._in_stream):
            return
        if self.leg_first_frame_s is None:
            self.leg_first_frame_s = asyncio.get_running_loop().time()
            self.first_frame_s = self.first_frame_s or self.leg_first_frame_s
        if self.splice:
            self.splice.delivered(whole)
            if self._frames_came and not self._frames_came.done():
                self._frames_came.set_result(None)

    def finish(self) -> Outcome:
        """The backend's response has ended in good order. Raises UpstreamError if its answer had not."""
        assert self.meter
        if self._refusal is not None:
            message = f"the backend answered {self._backend_status}: {self._refusal.decode(errors='replace')}"
            self.fail(HttpError(self._backend_status, message))
            return Outcome.BACKEND_ERROR
        rest = b""
        if self._later_leg and self.splice and (unterminated := self._later_leg.flush()):
            rest = self.meter.feed(self.splice.mend(unterminated))
        rest += self.meter.flush()
        ending = self.meter.ending()
        # After a pause, an answer that just stops may be our doing, and must not pass for a short one.
        if ending is Ending.MISSING or (ending is Ending.UNMARKED and self._later_leg):
            raise UpstreamError("ended its stream before the answer was finished")
        self.exchange.write(rest)
        self.exchange.end()
        failed = ending is Ending.ERROR or self._backend_status >= 400
        return Outcome.BACKEND_ERROR if failed else Outcome.COMPLETED

    def outcome_on_leaving(self) -> Outcome:
        """Clients hang up as soon as they read a stream's last frame, often before the response ends."""
        ending = self.meter.ending() if self.meter and self.meter.streams else None
        if ending is Ending.COMPLETE:
            return Outcome.COMPLETED
        return Outcome.BACKEND_ERROR if ending is Ending.ERROR else Outcome.CANCELLED

    def tally(self, job: Job, now_s: float, *, whole: bool) -> Tally:
        if self.meter is None or not self._worked:
            return Tally()
        return tally_of(self.meter, job, self.leg_first_frame_s, now_s, whole=whole)

    def fail(self, error: HttpError) -> None:
        """Half an unstreamed body can hold no error, so it is left open, and the connection is cut."""
        if self.exchange.status is None:
            send_error(self.exchange, error, self._own_headers())
        elif self._in_stream and not self.exchange.ended:
            framer = self.meter or self._dialect
            self.exchange.write(framer.error_frame(error.status, signed(error.message)))
            self.exchange.end()
