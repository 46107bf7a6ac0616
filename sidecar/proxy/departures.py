"""Lets a retry keep its place. A client that gives up waiting sends the same request again at once."""

from cachetools import TTLCache

from predictor import Prompt
from sidecar.proxy.request import Request

_MAX_REMEMBERED, _REMEMBERED_S = 10_000, 90.0


def fingerprint(request: Request, prompt: Prompt) -> int:
    """Not of its bytes: Codex writes a retry's fields in another order."""
    return hash((request.owner, request.job.tenant, request.exchange.head.path, prompt.model, *prompt.turns))


class Departures:
    def __init__(self, remembered_s: float = _REMEMBERED_S) -> None:
        self._arrivals_s: TTLCache[int, float] = TTLCache(_MAX_REMEMBERED, remembered_s)
        self._may_have_any = False  # the cache is slow even to say that it is empty

    def note(self, request: Request) -> None:
        """It has given up waiting."""
        if request.fingerprint is not None:
            self._arrivals_s[request.fingerprint], self._may_have_any = request.job.arrival_s, True

    def inherit(self, request: Request, prompt: Prompt) -> None:
        """One departure gives one retry its age."""
        self._may_have_any = self._may_have_any and bool(self._arrivals_s)
        if self._may_have_any and (arrival_s := self._arrivals_s.pop(fingerprint(request, prompt), None)):
            request.inherited_s, request.job.arrival_s = request.job.arrival_s - arrival_s, arrival_s
