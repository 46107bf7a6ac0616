"""Tenants' charges and rates, on their way to Redis and from the other replicas."""

from typing import Any

from policies.bounded import Recent
from policies.distributed.allocator import LeasedAllocator
from policies.distributed.leases import Account
from policies.distributed.shared_floors import FloorNews
from policies.job import CLASS_RANK, ServiceClass
from policies.queue_key import QueueKey
from policies.queueing.fairness import ALLOWANCE_REQUESTS, TOP_UP_REQUESTS
from sidecar.cluster.names import digest

_TTL_MS = 600_000
_MAX_NAMES = 50_000
_OVERTAKEN_S = 5.0  # a message that seems older means that Redis's clock was set back


class Accounts:
    def __init__(self, allocator: LeasedAllocator) -> None:
        self._allocator = allocator
        self._levels: dict[str, float] = {}
        self._by_name: Recent[str, Account] = Recent(_MAX_NAMES)
        self._heard_levels: Recent[tuple[QueueKey, ServiceClass], tuple[float, float]] = Recent()  # and when
        self._rates = allocator.rates
        for rate in self._rates.values():
            rate.unshared_s = {}

    @property
    def urgent(self) -> bool:
        """Charges can go with the next call, but a rate must not be spent again elsewhere."""
        return any(rate.unshared_s for rate in self._rates.values())

    def encode(self, account: Account | None) -> dict[str, object]:
        """Its part of a bid."""
        if account is None:
            return {"account": "", "level": "", "top_up": 0}
        return self._names(account) | {
            "top_up": TOP_UP_REQUESTS * self._allocator.typical_s(account.queue_key)
        }

    def granted(self, grant: dict[str, Any]) -> None:
        """A debtor wins only when all who wait are in debt, which tops everyone up."""
        if grant["in_debt"]:
            self._levels[grant["level"]] = grant["spent"] + grant["top_up"]

    def take(self, *, contended: bool, freed_a_tenant: bool) -> dict[str, object]:
        """All that has not been sent yet. The others hear of floors only while somebody waits."""
        allocator = self._allocator
        charges, allocator.charges, levels, self._levels = allocator.charges, [], self._levels, {}
        spent = []
        for kind, rate in self._rates.items():
            spent += [(kind, tenant, seconds) for tenant, seconds in (rate.unshared_s or {}).items()]
            rate.unshared_s = {}
        floors, allocator.floor_news = allocator.floor_news if contended else [], []
        news = {
            "floors": [(str(key), *rest) for key, *rest in floors],
            "rates": spent,
            "freed": freed_a_tenant,
        }
        return {
            "account_ttl_ms": _TTL_MS,
            "levels": levels,
            "charges": [
                self._names(account)
                | {
                    "amount": seconds,
                    "allowance": ALLOWANCE_REQUESTS * allocator.typical_s(account.queue_key),
                }
                for account, seconds in charges
            ],
            "rates": {f"rate:{kind}:{tenant}": seconds for kind, tenant, seconds in spent},
            "news": {kind: items for kind, items in news.items() if items},
        }

    def settle_rates(self, full_in_s: dict[str, float], now_s: float) -> None:
        """Redis also remembers what was spent before this replica began to listen."""
        for name, seconds in full_in_s.items():
            _, kind, tenant = name.split(":", 2)
            self._rates[kind].at_least(tenant, now_s + seconds, now_s)

    def adopt(self, balances: dict[str, tuple[float, float]], at_s: float) -> None:
        """One that we have never named is passed over: it comes with the reply to our first bid for it."""
        for name, (spent, level) in balances.items():
            if account := self._by_name.get(name):
                unsent_s = sum(seconds for each, seconds in self._allocator.charges if each == account)
                latest_level = self._latest_level(account, level, at_s)
                self._allocator.adopt_balance(account, spent + unsent_s, latest_level)

    def hear(self, news: dict[str, Any], now_s: float) -> None:
        self.adopt(news.get("balances", {}), news.get("at_s", 0.0))
        for queue_key, service_class, *figures in news.get("floors", ()):
            if service_class in CLASS_RANK:  # a later release may have more
                key = QueueKey.parse(queue_key)
                self._allocator.hear(FloorNews(key, ServiceClass(service_class), *figures))
        for kind, tenant, seconds in news.get("rates", ()):
            self._rates[kind].add(tenant, seconds, now_s)

    def _latest_level(self, account: Account, level: float, at_s: float) -> float:
        """News and replies come by different connections, so either may overtake the other."""
        heard, heard_at_s = self._heard_levels.get(account[:2], (level, at_s))
        if level < heard:
            if 0 <= heard_at_s - at_s < _OVERTAKEN_S:
                return heard
            self._allocator.forget_balances()  # Redis has lost its keys
        self._heard_levels[account[:2]] = level, at_s
        return level

    def _names(self, account: Account) -> dict[str, object]:
        group = f"{account.service_class}:{digest(str(account.queue_key))}"
        self._by_name[name := f"spent:{group}:{account.tenant}"] = account
        return {"level": f"level:{group}", "account": name}
