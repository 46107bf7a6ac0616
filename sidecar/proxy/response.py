"""The client's side of a queued request: whole frames, metered on the way, with our headers added."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from policies.job import Job, Outcome
from sidecar.http.encoding import Decoder
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError, ResponseHead
from sidecar.http.upstream import UpstreamError
from sidecar.protocols import Codec, Ending
from sidecar.protocols.continuation import Continuation
from sidecar.protocols.meter import MAX_FRAME_BYTES, FrameTooLarge, Framing, Meter, SideMeter, framing_of
from sidecar.proxy.errors import send_error, signed
from sidecar.proxy.passthrough import Pipe
from sidecar.proxy.usage import NO_TALLY, Tally, tally_of

_OURS = frozenset(
    {b"x-request-id", b"x-headway-queue-ms", b"x-headway-backend", b"x-headway-predicted-tokens"}
)
_UNBUFFERED = (b"X-Accel-Buffering", b"no")
_MAX_REFUSAL_BYTES = 2048
_MAX_PREAMBLE_BYTES = 2**20


class Interrupted(Exception):
    """We ended an attempt, for another request's sake."""


class Listener(Protocol):
    """Called from inside the parser. An UpstreamError that it raises ends the attempt."""

    def on_status(self, status: int) -> bool:
        """True holds the head back until the answer begins, so that another backend can still give it."""

    def on_error_frame(self) -> None: ...
    def on_first_token(self) -> None: ...
    def on_reply_id(self, reply_id: str) -> None: ...


class Reply(Pipe):
    """Outlives an attempt. A leg is the part of the answer that one attempt brings."""

    def __init__(
        self, exchange: Exchange, codec: Codec, own_headers: Callable[[], Headers], listener: Listener
    ) -> None:
        super().__init__(exchange)
        self.meter: Meter | None = None  # of what the client is given; None while nothing binds us
        self.continuation: Continuation | None = None  # set if the answer might be resumed
        self.seeks_id = False  # a later request may name the answer
        self.first_token_s: float | None = None
        self.leg_first_token_s: float | None = None
        self._codec = codec
        self._own_headers = own_headers
        self._listener = listener
        self._ping_interval_s = 0.0
        self._ping_timer: asyncio.TimerHandle | None = None
        self._in_stream = self._worked = self._held = self._resumed = False
        self._flowing = False  # nothing is to be done with whole frames but count them and pass them on
        self._refusal: bytearray | None = None  # the body of a backend's error that came after our 200
        self._withheld_error = b""  # a backend's own error frame, while another may yet answer
        self._preamble: bytes | None = None  # frames held back with the head; None if none are to be
        self._counted_tokens: int | None = None
        self._frames_came: asyncio.Future[None] | None = None

    def detach(self) -> None:
        """Nothing more may be delivered."""
        del self._own_headers, self._listener

    async def next_frames(self) -> None:
        self._frames_came, self._flowing = asyncio.get_running_loop().create_future(), False
        await self._frames_came

    def interrupt(self) -> bool:
        """Makes the attempt raise Interrupted. False if it has already ended."""
        return self.connection is not None and self.connection.interrupt(Interrupted())

    def hold_preamble(self) -> None:
        """For this leg. vLLM opens its stream before it reports that a KV transfer has failed."""
        self._preamble = b""

    def begin_leg(self) -> None:
        self._preamble, self._flowing = None, False
        self.leg_first_token_s, self._refusal, self._resumed = None, None, self.meter is not None
        if self._ping_interval_s and self._ping_timer is None:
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
        self._head, self._leg = head, _meter_for(head, self._codec)
        self._held = self._listener.on_status(head.status)
        if not self._held:
            self._accept_leg()

    def on_body(self, data: bytes) -> None:
        if (leg := self._leg).streams:
            if self._flowing and leg.passes(data):
                self.exchange.write(data)
                return self.continuation.delivered(data) if self.continuation else None
            try:
                return self._on_frames(self._leg.cut(data))
            except FrameTooLarge:
                raise UpstreamError(f"sent a frame larger than {MAX_FRAME_BYTES} bytes") from None
        if self._held:
            self._accept_leg()
        if self._refusal is not None:
            self._refusal += data[: _MAX_REFUSAL_BYTES - len(self._refusal)]
            return None
        self.exchange.write(self._leg.feed(data))
        return self._seek_id(self._leg)

    def finish(self) -> Outcome:
        """The backend's response has ended in good order. Raises UpstreamError if its answer had not."""
        leg, status = self._leg, self._head.status
        rest = (self._preamble or b"") + leg.flush()
        if self._resumed and self.continuation:
            rest = self.continuation.mend(rest)
        ending = (self.meter if self._resumed and self.meter and leg.streams else leg).ending(rest)
        # After a resume, an answer that just stops may be our doing, and must not pass for a short one.
        if ending is Ending.MISSING or (ending is Ending.UNMARKED and self._resumed):
            raise UpstreamError("ended its stream before the answer was finished")
        if self._held:
            self._accept_leg()
        if self._refusal is not None:
            message = f"the backend answered {status}: {self._refusal.decode(errors='replace')}"
            self.fail(HttpError(status, message))
            return Outcome.BACKEND_ERROR
        self._end_with(rest)
        return Outcome.BACKEND_ERROR if ending is Ending.ERROR or status >= 400 else Outcome.COMPLETED

    def close(self) -> Outcome:
        """Ends a stream that broke when there was no more to say."""
        assert self.continuation and self.meter
        self._counted_tokens = self.continuation.tokens
        self._end_with(self.continuation.closing(self.meter.sample()))
        return Outcome.COMPLETED

    def outcome_on_leaving(self) -> Outcome:
        """Clients hang up as soon as they read a stream's last frame, often before the response ends."""
        ending = self.meter.ending() if self.meter and self.meter.streams else None
        if ending is Ending.COMPLETE:
            return Outcome.COMPLETED
        return Outcome.BACKEND_ERROR if ending is Ending.ERROR else Outcome.CANCELLED

    def tally(self, job: Job, now_s: float, *, whole: bool) -> Tally:
        if self.meter is None or not self._worked:
            return NO_TALLY
        return tally_of(self.meter, job, self.leg_first_token_s, now_s, self._counted_tokens, whole=whole)

    def fail(self, error: HttpError, cors: Headers | None = None) -> None:
        """Half an unstreamed body can hold no error, so it is left open, and the connection is cut."""
        if self.exchange.status is None:
            send_error(self.exchange, error, self._own_headers() + (cors or []))
        elif self._in_stream and not self.exchange.ended:
            framer = self.meter or self._codec
            self.exchange.write(
                self._withheld_error or framer.error_frame(error.status, signed(error.message))
            )
            self.exchange.end()

    def _end_with(self, frames: bytes) -> None:
        assert self.meter
        self.exchange.write(self.meter.count(frames))
        self.exchange.end()

    def _accept_leg(self) -> None:
        head, leg, self._held = self._head, self._leg, False
        self.stop_pinging()
        if self.meter is None:
            self.meter, self._worked = leg, head.status < 400
            self.continuation = self.continuation if leg.streams else None
        if self.exchange.status is not None:
            self._refusal = None if leg.streams else bytearray()
            return
        headers = head.end_to_end(_OURS) + self._own_headers()
        self._in_stream = leg.streams
        if leg.streams and b"x-accel-buffering" not in head.fields:
            headers.append(_UNBUFFERED)
        self.exchange.start(head.status, head.reason, headers, sized=b"content-length" in head.fields)

    def _on_frames(self, frames: bytes) -> None:
        frames, error = self._leg.split_at_error(frames)
        if frames:
            self._deliver(frames)
        if error:
            self._withheld_error = error
            self._listener.on_error_frame()
            self._deliver(error)

    def _deliver(self, frames: bytes) -> None:
        if self._preamble is not None:
            if not self._leg.shows_output(frames) and len(self._preamble) < _MAX_PREAMBLE_BYTES:
                self._preamble += frames
                return
            frames, self._preamble = self._preamble + frames, None
        if self._held:
            self._accept_leg()
        meter, continuation = self.meter, self.continuation
        assert meter
        if self._resumed and continuation and not (frames := continuation.mend(frames)):
            return
        self._withheld_error = b""
        self.exchange.write(meter.count(frames))
        if self.leg_first_token_s is None:
            self._seek_id(meter)
            if meter.shows_output(frames):
                self.leg_first_token_s = asyncio.get_running_loop().time()
                self.first_token_s = self.first_token_s or self.leg_first_token_s
                self._listener.on_first_token()
        if continuation:
            continuation.delivered(frames)
            if self._frames_came and not self._frames_came.done():
                self._frames_came.set_result(None)
        self._flowing = self.leg_first_token_s is not None and not self._resumed

    def _seek_id(self, meter: Meter) -> None:
        if self.seeks_id and self._worked and (reply_id := self._codec.reply_id(meter.sample())):
            self.seeks_id = False
            self._listener.on_reply_id(reply_id)


def _meter_for(head: ResponseHead, codec: Codec) -> Meter:
    fields = head.fields
    framing = framing_of(fields.get(b"content-type", b"")) if head.status == 200 else Framing.NONE
    coding = fields.get(b"content-encoding", b"")
    if coding or (framing is not Framing.NONE and b"content-length" in fields):
        return SideMeter(codec, framing, Decoder(coding))
    return Meter(codec, framing)
