"""Tells a client, in its own API, why it gets no answer."""

import orjson

from policies.decisions import Refuse
from policies.job import Outcome
from sidecar.http.exchange import Exchange
from sidecar.http.messages import Headers, HttpError
from sidecar.protocols import codec_of

_STATUS = {
    Outcome.QUEUE_FULL: 429,
    Outcome.RATE_LIMITED: 429,
    Outcome.WAITED_TOO_LONG: 503,
    Outcome.DEADLINE_MISSED: 503,
}
_OUTCOME = {
    401: Outcome.UNAUTHORIZED,
    403: Outcome.UNAUTHORIZED,
    429: Outcome.QUEUE_FULL,
    503: Outcome.BACKEND_FAILED,
}


class Refused(HttpError):
    """The scheduler's refusal."""

    def __init__(self, refusal: Refuse) -> None:
        super().__init__(_STATUS[refusal.outcome], refusal.reason, refusal.retry_after_s)
        self.outcome = refusal.outcome


def outcome_of(error: HttpError) -> Outcome:
    return error.outcome if isinstance(error, Refused) else _OUTCOME.get(error.status, Outcome.INVALID)


def send_error(exchange: Exchange, error: HttpError, headers: Headers | None = None) -> None:
    headers = [(b"Content-Type", b"application/json"), *(headers or ()), *error.headers()]
    if error.status == 401:
        headers.append((b"WWW-Authenticate", b"Bearer"))
    body = codec_of(exchange.head.path).error(error.status, signed(error.message))
    exchange.respond(error.status, headers, orjson.dumps(body))


def signed(message: str) -> str:
    """So that nobody searches the backend's source for our words."""
    return f"headway: {message}"
