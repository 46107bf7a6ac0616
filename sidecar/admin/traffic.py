"""Who sends requests, how they fare, and which rules they meet. It is bounded, as clients invent names."""

import functools
import ipaddress
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field

from policies.job import CLASS_RANK, Phase, ServiceClass
from policies.view import SchedulerView
from sidecar.admin.journal import Journal
from sidecar.admin.pausable import pausable_view
from sidecar.admin.traffic_views import ClientView, GaveUp, RuleView, TrafficView
from sidecar.clients.base import Client
from sidecar.clients.table import CLIENTS
from sidecar.config import Settings
from sidecar.config.tenants import RuleSettings
from sidecar.proxy.records import Records
from sidecar.proxy.tracking import Tracker
from sidecar.record import Record, milliseconds

_KNOWN = {each.name: each for each in CLIENTS}
_MAX_UNKNOWN, _MAX_WAITS = 64, 50
_OTHERS = "(other)"


@dataclass(slots=True)
class _Seen:
    classes: Counter[ServiceClass] = field(default_factory=Counter)
    backend_s: float = 0.0
    unclassed: int = 0
    unnamed: int = 0
    held_by_keys: Counter[str] = field(default_factory=Counter)
    gave_up: int = 0
    gave_up_after_s: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_WAITS))
    max_gave_up_after_s: float = 0.0


class Traffic:
    def __init__(
        self, scheduler: SchedulerView, records: Records, tracker: Tracker, journal: Journal
    ) -> None:
        self._scheduler = scheduler
        self._records, self._tracker, self._journal = records, tracker, journal
        self._known: dict[str, _Seen] = {}
        self._unknown: dict[str, _Seen] = {}
        self._rules: list[RuleSettings] = []
        self._matches: Counter[int | None] = Counter()  # by a rule's index
        self._under_old_rules: set[str] = set()  # the keys of jobs

    def configure(self, settings: Settings) -> None:
        self._records.flush()
        self._tenants = {each.name: each for each in settings.tenants}
        self._keyed = any(each.keys for each in settings.tenants)
        self._others_have_a_class = settings.other_tenants.sets_class
        if settings.rules != self._rules:
            self._rules, self._matches = settings.rules, Counter()
            self._under_old_rules = set(self._tracker.in_flight)

    def observe(self, record: Record) -> None:
        if record.job.key in self._under_old_rules:
            self._under_old_rules.remove(record.job.key)
        elif record.rule is not None or record.job.state.phase is not Phase.NEW:
            self._matches[record.rule] += 1
        if record.job.state.phase is Phase.NEW:  # it may have ended before its client could be told
            return
        seen = self._seen(record.client)
        seen.classes[record.service_class] += 1
        seen.backend_s += record.backend_s
        if record.gave_up:
            seen.gave_up += 1
            seen.gave_up_after_s.append(waited_s := record.total_s - record.inherited_s)
            seen.max_gave_up_after_s = max(seen.max_gave_up_after_s, waited_s)
        self._note_what_is_missing(seen, record, _KNOWN.get(record.client))

    def view(self) -> TrafficView:
        clients = [_client_view(name, seen) for name, seen in (self._known | self._unknown).items()]
        return {
            "requests": sum(each["requests"] for each in clients),
            "clients": sorted(clients, key=lambda each: -each["backend_s"]),
            "rules": [_rule_view(rule, self._matches[index]) for index, rule in enumerate(self._rules)],
            "requests_under_rules": self._matches.total(),
            "loads": self._journal.loads.rows(),
            "caches": [
                {"backend": each.name, "saving_share": each.cache_saving_share, "kept_share": kept_share}
                for each in self._scheduler.backends()
                if (kept_share := each.cache_kept_share) is not None
            ],
            "pausable": pausable_view(self._journal.backend_s),
        }

    def _seen(self, name: str) -> _Seen:
        table = self._known if name in _KNOWN else self._unknown
        if table is self._unknown and name not in table and len(table) >= _MAX_UNKNOWN:
            name = _OTHERS
        return table.get(name) or table.setdefault(name, _Seen())

    def _note_what_is_missing(self, seen: _Seen, record: Record, client: Client | None) -> None:
        holders = record.job.holders  # with keys, the first is the key's tenant
        tenant = self._tenants.get(holders[0].name if self._keyed and holders else record.tenant)
        if client is None:
            has_a_class = tenant.sets_class if tenant else self._others_have_a_class
            is_default = record.service_class is ServiceClass.STANDARD and record.rule is None
            seen.unclassed += is_default and not has_a_class
            return
        is_nobody = (
            tenant and tenant.name == record.tenant if self._keyed else _is_address(record.tenant_label)
        )
        seen.unnamed += bool(client.person_headers and is_nobody)
        # By the key's class and not the request's, which is also lower for a background call.
        is_low = tenant and CLASS_RANK[tenant.service_class] > CLASS_RANK[client.service_class]
        if self._keyed and tenant and is_low and record.rule is None:
            seen.held_by_keys[tenant.name] += 1


@functools.lru_cache(maxsize=256)
def _is_address(tenant: str) -> bool:
    try:
        ipaddress.ip_address(tenant)
    except ValueError:
        return False
    return True


def _client_view(name: str, seen: _Seen) -> ClientView:
    return {
        "name": name,
        "usual_class": _KNOWN[name].service_class if name in _KNOWN else None,
        "requests": seen.classes.total(),
        "backend_s": seen.backend_s,
        "classes": {each: seen.classes[each] for each in ServiceClass if seen.classes[each]},
        "unclassed": seen.unclassed,
        "unnamed": seen.unnamed,
        "held_by_keys": dict(seen.held_by_keys),
        "gave_up": _gave_up(seen) if seen.gave_up else None,
    }


def _gave_up(seen: _Seen) -> GaveUp:
    return {
        "requests": seen.gave_up,
        "median_ms": milliseconds(statistics.median(seen.gave_up_after_s)),
        "max_ms": milliseconds(seen.max_gave_up_after_s),
    }


def _rule_view(rule: RuleSettings, matches: int) -> RuleView:
    conditions = list(rule.model_dump(exclude_defaults=True, exclude={"service_class"}))
    return {"service_class": rule.service_class, "conditions": conditions, "matches": matches}
