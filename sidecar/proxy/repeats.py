"""The one place that decides whether a request may run twice.

Whatever would send a request again that a backend may have begun goes by this: a resend on a stale
connection, a retry, a restart, and the fallback from a split.
"""

from sidecar.config.backends import RetrySettings
from sidecar.http.messages import RequestHead
from sidecar.protocols import Json, Purpose, Route
from sidecar.protocols.routes import STEERING_PATH

_SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS")


def may_run_twice(retries: RetrySettings, head: RequestHead, route: Route, body: Json) -> bool:
    """Only a request that queues needs its `body` read."""
    return retries.are_on and not _has_an_effect(head, route, body)


def _has_an_effect(head: RequestHead, route: Route, body: Json) -> bool:
    """Whether it may do more than compute its answer."""
    if route.purpose is Purpose.WORK:
        return route.codec.has_an_effect(body)
    only_reads = head.method in _SAFE_METHODS or (route.takes_json and head.path != STEERING_PATH)
    return route.purpose is Purpose.MANAGEMENT or not only_reads
