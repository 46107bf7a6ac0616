"""Keeps Redis told of what this replica holds and wants, and brings the scheduler its leases.

One call is in flight at a time, and carries all that has changed since the last. A request that does not
wait costs two: one for its lease, and one to give that back.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import orjson

from policies.bounded import Recent
from policies.distributed.leases import Lease, Slots
from policies.distributed.sharing import Bid, SharedScheduler
from sidecar.cluster import names
from sidecar.cluster.accounts import Accounts
from sidecar.cluster.link import FAILURES, Link
from sidecar.dispatcher import Dispatcher
from sidecar.fleet.backend import Backend

log = logging.getLogger("headway")

LEASE_S, _RENEWAL_S = 6.0, 1.0
_UNTRIED = "has not been reached yet"
_MAX_CAUSES_LOGGED = 10
_CLOCK_JITTER_S, _CLOCK_STEP_S = 0.003, 0.1
_MUTE_S = 0.25  # for a bid's option whose lease went unused, as when it is another model's turn


class Coordinator:
    def __init__(
        self, link: Link, dispatcher: Dispatcher, scheduler: SharedScheduler, backends: Mapping[str, Backend]
    ) -> None:
        self.link = link
        self.replicas = 1  # as last heard
        self.problem: str | None = _UNTRIED  # continues "Redis ..."
        self._logged: set[str] = set()  # the causes of this outage
        self._dispatcher, self._scheduler, self._backends = dispatcher, scheduler, backends
        self._accounts = Accounts(scheduler)
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._woken = self._contended = self._closing = self._tenant_freed = False
        self._machine, self._neighbours = names.machine(), 1  # the replicas on it
        self._clock_offset_s = 0.0
        self._seen_grant = 0
        self._muted_until_s: dict[tuple[str, Slots], float] = {}
        self._pools: Recent[str, Slots] = Recent(names.MAX_POOLS)  # by their names in Redis
        # What Redis takes us to hold and want.
        self._told: tuple[Counter[str], Counter[str], list[Bid]] = Counter(), Counter(), []

    async def __aenter__(self) -> Self:
        await self._call()
        self._dispatcher.on_change = self._changed.set
        self._listening = asyncio.create_task(self.link.listen(self._on_message))
        self._talking = asyncio.create_task(self._talk())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing, self._dispatcher.on_change = True, None
        self._changed.set()
        self._listening.cancel()
        await asyncio.gather(self._talking, self._listening, return_exceptions=True)
        if not self.problem:
            with contextlib.suppress(*FAILURES):
                await self.link.exchange(self._message(Counter(), Counter(), []) | {"ttl_s": 0})
        await self.link.close()

    async def _talk(self) -> None:
        renew_at_s = self._loop.time() + _RENEWAL_S
        while not self._closing:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(min([renew_at_s, *self._muted_until_s.values()])):
                    await self._changed.wait()
            self._changed.clear()
            now_s = self._loop.time()
            self._muted_until_s = {name: at_s for name, at_s in self._muted_until_s.items() if at_s > now_s}
            if due := now_s >= renew_at_s:
                self._dispatcher.run(self._scheduler.retry_tenants)  # their holder may have died
            if due or not self.problem:
                await self._call(forced=due)
            if due:
                renew_at_s = self._loop.time() + _RENEWAL_S

    async def _call(self, *, forced: bool = True) -> None:
        try:
            slots, tenants, bids = state = self._state()
            if not (forced or self._woken or self._accounts.urgent) and state == self._told:
                return
            self._woken = self._tenant_freed = False
            message = self._message(slots, tenants, bids) | {"asks_elsewhere": forced}
            self._told = state
            self._apply(await self.link.exchange(message))
        except FAILURES as error:
            self._go_alone(self.link.describe(error))
        except Exception as error:  # whatever is wrong, requests must not wait for leases that never come
            self._go_alone(f"could not be used ({type(error).__name__} in this replica)", error)

    def _state(self) -> tuple[Counter[str], Counter[str], list[Bid]]:
        scheduler = self._scheduler
        slots: Counter[str] = Counter()
        for each, held in scheduler.held_slots().items():
            slots[self._pool(each)] += held
        bids = [] if self.problem else self._bids()
        if muted := self._muted_until_s:
            bids = [
                replace(bid, options=options)
                for bid in bids
                if (options := [each for each in bid.options if (bid.name, each[0]) not in muted])
            ]
        return slots, Counter(scheduler.held_by_tenant()), bids

    def _bids(self) -> list[Bid]:
        bids = self._scheduler.bids(self._clock_offset_s, self._loop.time())
        return [replace(bid, name=names.digest(bid.name)) for bid in bids]

    def _message(self, slots: Counter[str], tenants: Counter[str], bids: list[Bid]) -> dict[str, Any]:
        return {
            "ttl_s": LEASE_S,
            "machine": self._machine,
            "replicas": self.replicas,
            "seen": self._seen_grant,
            "slots": " ".join(_counts(slots.items())),
            "tenants": tenants,
            "more_wait": self._scheduler.waiting_count > len(bids),
            "bids": list(map(self._wire_bid, bids)),
            **self._accounts.take(contended=self._contended, freed_a_tenant=bool(self._told[1] - tenants)),
        }

    def _wire_bid(self, bid: Bid) -> dict[str, object]:
        options = _counts((self._pool(slots), count) for slots, count in bid.options)
        return {
            "name": bid.name,
            "rank": bid.rank,
            "on_floor": bid.on_floor,
            "earned_s": bid.earned_s,
            "followed": bid.followed,
            "key": bid.key,
            "tenant": bid.tenant,
            "max_running": bid.max_running if bid.max_running < math.inf else 0,
            "options": " ".join(options),
            "among": names.digest(" ".join(sorted(options))),
            **self._accounts.quota_of(bid.account),
        }

    def _apply(self, reply: dict[str, Any]) -> None:
        """Lua writes an empty list as an object, and both iterate as nothing."""
        now_s, scheduler = self._loop.time(), self._scheduler
        self._contended, rejoined = reply["contended"], bool(self.problem)
        if not self._contended:
            scheduler.forget_floors()
        if not reply["gathering"]:
            self.replicas, self._neighbours = reply["replicas"], reply["neighbours"]
        # A slow reply makes the offset look smaller. It is kept steady, or no bid would equal the last.
        if rejoined or not -_CLOCK_STEP_S < reply["now_s"] - now_s - self._clock_offset_s < _CLOCK_JITTER_S:
            self._clock_offset_s = reply["now_s"] - now_s
        if "elsewhere" in reply:
            pools = ((self._pools.get(name), count) for name, count in (reply["elsewhere"] or {}).items())
            scheduler.running_elsewhere({pool.backend: count for pool, count in pools if pool})
        self._accounts.settle_rates(reply["full_in_s"] or {}, now_s)
        if self.problem:
            self.problem = None
            self._logged.clear()
            log.info("sharing the queue through Redis", extra={"fields": {"replicas": self.replicas}})
            self._dispatcher.run(scheduler.join)
        slots, tenants, bids = self._told
        for grant in reply["grants"]:
            self._seen_grant = grant["number"]
            self._accounts.granted(grant)
            slots[grant["slots"]] += 1
            tenants.update(filter(None, [grant["tenant"]]))
            bids[:] = [bid for bid in bids if bid.name != grant["bid"]]
            if rejoined or (pool := self._pools.get(grant["slots"])) is None:
                self._changed.set()  # to give it back: the slot may have been filled while we were alone
                continue
            waiting_count, lease = scheduler.waiting_count, Lease(pool, grant["tenant"])
            on_floor = self._bid_that_won(grant) if grant["on_floor"] else None
            self._dispatcher.run(functools.partial(scheduler.grant, lease, on_floor=on_floor))
            # A job whose tenant turns out to be full may be all that was in its way.
            unused = scheduler.waiting_count == waiting_count and not reply["full_tenants"]
            if unused and self._still_bids(grant):
                self._muted_until_s[grant["bid"], pool] = now_s + _MUTE_S
        if reply["grants"] and bids:  # until it hears that we have seen those, Redis takes us for silent
            self._wake()
        # Only now, or a lease that is for one tenant could find another first in line.
        if reply["balances"] and scheduler.waiting_count:
            self._accounts.adopt(reply["balances"], reply["now_s"])
            self._changed.set()  # another tenant may now be first
        if reply["full_tenants"]:
            self._dispatcher.run(functools.partial(scheduler.tenants_are_full, reply["full_tenants"]))
            if self._tenant_freed:  # that news may have overtaken this reply
                self._dispatcher.run(scheduler.retry_tenants)

    def _bid_that_won(self, grant: dict[str, Any]) -> Bid | None:
        """Its class may have earned the turn by waiting on another replica."""
        bid = next((bid for bid in self._bids() if bid.name == grant["bid"]), None)
        return bid and replace(bid, earned_s=max(bid.earned_s, grant["earned_s"]))

    def _still_bids(self, grant: dict[str, Any]) -> bool:
        """For the very lease that it has just left unused."""
        return any(
            (bid.name, bid.tenant) == (grant["bid"], grant["tenant"])
            and any(self._pool(slots) == grant["slots"] for slots, _ in bid.options)
            for bid in self._bids()
        )

    def _go_alone(self, problem: str, unexpected: Exception | None = None) -> None:
        if problem not in self._logged and len(self._logged) < _MAX_CAUSES_LOGGED:
            self._logged.add(problem)
            message = f"Redis {problem}; going on alone with 1/{self.replicas} of the shared slots"
            log.warning(message, exc_info=unexpected)
        self.problem = problem
        local = {name: self._neighbours for name, each in self._backends.items() if names.is_local(each)}
        self._dispatcher.run(functools.partial(self._scheduler.go_alone, self.replicas, local))

    def _wake(self) -> None:
        self._woken = True
        self._changed.set()

    def _on_message(self, data: bytes) -> None:
        if not data:
            self._wake()
            return
        with contextlib.suppress(ValueError, KeyError, TypeError):  # not ours, or of another release
            news = orjson.loads(data)
            if news["from"] != self.link.replica:
                self._accounts.hear(news, self._loop.time())
                if news.get("freed"):
                    self._tenant_freed = True
                    self._dispatcher.run(self._scheduler.retry_tenants)
                self._changed.set()

    def _pool(self, slots: Slots) -> str:
        name = names.pool_name(self._backends[slots.backend], slots.queue_key)
        self._pools[name] = slots
        return name


def _counts(pairs: Iterable[tuple[str, int]]) -> list[str]:
    return [f"{name}={count}" for name, count in pairs]
