"""One replica's side of `exchange.lua`: the message that it sends, and what it does with the reply.

It does no I/O and has no clock, so the invariant fuzzer can drive it as the coordinator does.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from policies import events, precedence
from policies.bounded import Recent
from policies.distributed.allocator import LeasedAllocator
from policies.distributed.leases import Bid, Lease, SlotGroup
from sidecar.cluster import names
from sidecar.cluster.accounts import Accounts

_CLOCK_JITTER_S, _CLOCK_STEP_S = 0.003, 0.1


@dataclass(frozen=True, slots=True)
class Timings:
    lease_s: float = 6.0  # what a replica holds expires this long after its last call
    renewal_s: float = 1.0
    mute_s: float = 0.25  # for a bid's option whose lease went unused, as when it is another model's turn


class Standing(NamedTuple):
    """What a replica holds and wants."""

    slots: Counter[str]
    tenants: Counter[str]
    bids: list[Bid]


class Exchange:
    def __init__(
        self,
        allocator: LeasedAllocator,
        send: Callable[[events.Event], None],
        name_of: Callable[[SlotGroup], str],
        timings: Timings,
    ) -> None:
        self.replicas = self.neighbours = 1  # in all and on this machine, as last heard
        self.told = Standing(Counter(), Counter(), [])  # as Redis has it
        self.must_call = False  # even if nothing has changed here
        self._allocator, self._send, self._name_of, self._timings = allocator, send, name_of, timings
        self._accounts = Accounts(allocator)
        self._machine = names.machine()
        self._contended = self._tenant_freed = False
        self._clock_offset_s = 0.0
        self._seen_grant = 0
        self._muted_until_s: dict[tuple[str, SlotGroup], float] = {}
        self._groups: Recent[str, SlotGroup] = Recent(names.MAX_POOLS)  # by their names in Redis

    @property
    def unmute_at_s(self) -> float:
        return min(self._muted_until_s.values(), default=math.inf)

    def message(self, now_s: float, *, renewal: bool) -> dict[str, Any] | None:
        """None if Redis knows it all already."""
        standing = self._standing(now_s)
        if not (renewal or self.must_call or self._accounts.urgent) and standing == self.told:
            return None
        self.must_call = self._tenant_freed = False
        message = self._encode(standing) | {"asks_elsewhere": renewal}
        self.told = standing
        return message

    def farewell(self) -> dict[str, Any]:
        return self._encode(Standing(Counter(), Counter(), [])) | {"ttl_s": 0}

    def apply(self, reply: dict[str, Any], now_s: float) -> bool:
        """True if the next message may differ. Lua writes an empty list as `{}`, which iterates alike."""
        allocator, rejoined = self._allocator, not self._allocator.joined
        self._contended = reply["contended"]
        if not self._contended:  # which is when a single replica's model queues end
            allocator.floors.accounts.clear()
        if not reply["gathering"]:
            self.replicas, self.neighbours = reply["replicas"], reply["neighbours"]
        # A slow reply makes the offset look smaller. It is kept steady, or no bid would equal the last.
        if rejoined or not -_CLOCK_STEP_S < reply["now_s"] - now_s - self._clock_offset_s < _CLOCK_JITTER_S:
            self._clock_offset_s = reply["now_s"] - now_s
        if "elsewhere" in reply:
            groups = ((self._groups.get(name), count) for name, count in (reply["elsewhere"] or {}).items())
            allocator.running_elsewhere({group.backend: count for group, count in groups if group})
        self._accounts.settle_rates(reply["full_in_s"] or {}, now_s)
        if rejoined:
            allocator.join()
            self._send(events.Tick())
        # A job whose tenant is full must not stand in a lease's way. Our grants count towards the limits too.
        full_tenants = set(reply["full_tenants"])
        allocator.tenants_are_full(full_tenants - {grant["tenant"] for grant in reply["grants"]})
        for grant in reply["grants"]:
            self._note_grant(grant)
            # After a time alone the slot may have been filled, so the next message gives it back.
            group = None if rejoined else self._groups.get(grant["slots"])
            if not (group and self._use_grant(grant, group, now_s)):
                full_tenants.discard(grant["tenant"])
        if reply["grants"] and self.told.bids:  # until it hears that we have seen those, we count as silent
            self.must_call = True
        # Only now, or a lease that is for one tenant could find another first in line.
        if rebalanced := bool(reply["balances"] and allocator.waiting_count):
            self._accounts.adopt(reply["balances"], reply["now_s"])
        if full_tenants:
            allocator.tenants_are_full(full_tenants)
            self._send(events.Tick())
            if self._tenant_freed:  # that news may have overtaken this reply
                self.retry_tenants()
        return rebalanced or bool(reply["grants"])

    def hear(self, news: dict[str, Any], now_s: float) -> None:
        """From another replica."""
        self._accounts.hear(news, now_s)
        if news.get("freed"):
            self._tenant_freed = True
            self.retry_tenants()

    def retry_tenants(self) -> None:
        self._allocator.retry_tenants()
        self._send(events.Tick())

    def _standing(self, now_s: float) -> Standing:
        slots: Counter[str] = Counter()
        for group, held in self._allocator.held_slots().items():
            slots[self._name(group)] += held
        bids = self._bids(now_s) if self._allocator.joined else []
        self._muted_until_s = muted = {key: at_s for key, at_s in self._muted_until_s.items() if at_s > now_s}
        if muted:
            bids = [
                replace(bid, options=options)
                for bid in bids
                if (options := [each for each in bid.options if (bid.name, each[0]) not in muted])
            ]
        return Standing(slots, self._allocator.held_by_tenant(), bids)

    def _bids(self, now_s: float) -> list[Bid]:
        bids = self._allocator.bids(self._clock_offset_s, now_s)
        return [replace(bid, name=names.digest(bid.name)) for bid in bids]

    def _encode(self, standing: Standing) -> dict[str, Any]:
        slots, tenants, bids = standing
        return {
            "ttl_s": self._timings.lease_s,
            "machine": self._machine,
            "replicas": self.replicas,
            "seen": self._seen_grant,
            "slots": " ".join(_counts(slots.items())),
            "tenants": tenants,
            "more_wait": self._allocator.waiting_count > len(bids),
            "bids": list(map(self._encode_bid, bids)),
            "floor_rank": precedence.ON_FLOOR,
            **self._accounts.take(
                contended=self._contended, freed_a_tenant=bool(self.told.tenants - tenants)
            ),
        }

    def _encode_bid(self, bid: Bid) -> dict[str, object]:
        options = _counts((self._name(group), count) for group, count in bid.options)
        return {
            "name": bid.name,
            "rank": bid.rank,
            "on_floor": bid.on_floor,
            "earned_s": bid.waited_s,
            "followed": bid.followed,
            "key": bid.key,
            "tenant": bid.tenant,
            "max_running": bid.max_running if bid.max_running < math.inf else 0,
            "options": " ".join(options),
            "among": names.digest(" ".join(sorted(options))),
            **self._accounts.encode(bid.account),
        }

    def _note_grant(self, grant: dict[str, Any]) -> None:
        slots, tenants, bids = self.told
        self._seen_grant = grant["number"]
        self._accounts.granted(grant)
        slots[grant["slots"]] += 1
        tenants.update(filter(None, [grant["tenant"]]))
        # A place is kept for its follower until we call, even if that one's tenant can no longer bid.
        self.must_call |= any(bid.followed for bid in bids if bid.name == grant["bid"])
        bids[:] = [bid for bid in bids if bid.name != grant["bid"]]

    def _use_grant(self, grant: dict[str, Any], group: SlotGroup, now_s: float) -> bool:
        """False if no job took it."""
        waiting_count = self._allocator.waiting_count
        turn = self._bid_for(grant, now_s) if grant["on_floor"] else None
        if turn:  # its class may have earned the turn by waiting on another replica
            turn = replace(turn, waited_s=max(turn.waited_s, grant["earned_s"]))
        self._send(events.Grant(Lease(group, grant["tenant"], turn)))
        if self._allocator.waiting_count < waiting_count:
            return True
        bid = self._bid_for(grant, now_s)
        options = [self._name(each) for each, _ in bid.options] if bid else []
        if bid and bid.tenant == grant["tenant"] and grant["slots"] in options:
            self._muted_until_s[bid.name, group] = now_s + self._timings.mute_s
        return False

    def _bid_for(self, grant: dict[str, Any], now_s: float) -> Bid | None:
        """What now stands in the place that won it."""
        return next((bid for bid in self._bids(now_s) if bid.name == grant["bid"]), None)

    def _name(self, group: SlotGroup) -> str:
        self._groups[name := self._name_of(group)] = group
        return name


def _counts(pairs: Iterable[tuple[str, int]]) -> list[str]:
    return [f"{name}={count}" for name, count in pairs]
