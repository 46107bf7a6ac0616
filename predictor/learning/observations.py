"""What finished requests taught, kept for retraining in a bounded set that no tenant can take over."""

from collections import deque
from enum import StrEnum, auto
from typing import NamedTuple

from predictor.features import Features
from predictor.learning.kinds import Kind

MOST_OBSERVATIONS = 8000
MOST_TENANTS = 256  # with a share of their own; the rest have one between them
LONGEST_KEPT_NS = 14 * 24 * 3600 * 10**9


class Ending(StrEnum):
    """After any but the first, the tokens seen are only a lower bound on the answer's length."""

    FINISHED = auto()
    CAPPED = auto()
    HUNG_UP = auto()


class Observation(NamedTuple):
    """As private as the prompt."""

    at_ns: int  # since the epoch; no two are the same
    kind: Kind
    features: Features
    token_limit: int | None
    tokens: int
    ending: Ending


class Observations:
    """When it is full, whoever has most gives up their oldest."""

    def __init__(self, capacity: int = MOST_OBSERVATIONS) -> None:
        self._capacity = capacity
        self._size = 0
        self._by_tenant: dict[str | None, deque[Observation]] = {}

    def __len__(self) -> int:
        return self._size

    def add(self, observation: Observation) -> None:
        tenant, shares = observation.kind.tenant, self._by_tenant
        owner = tenant if tenant in shares or len(shares) < MOST_TENANTS else None
        if owner not in shares:
            shares[owner] = deque()
        shares[owner].append(observation)
        self._size += 1
        if self._size > self._capacity:
            largest = max(shares.values(), key=len)
            for _ in range(1 + len(largest) // 64):  # several, so that the search is rare
                largest.popleft()
                self._size -= 1

    def expire(self, now_ns: int) -> None:
        """Without this, a tenant who has left would keep a share for ever."""
        for tenant, share in list(self._by_tenant.items()):
            while share and share[0].at_ns < now_ns - LONGEST_KEPT_NS:
                share.popleft()
                self._size -= 1
            if not share:
                del self._by_tenant[tenant]

    def shares(self) -> list[list[Observation]]:
        """A copy of each tenant's, oldest first."""
        return [list(share) for share in self._by_tenant.values() if share]
