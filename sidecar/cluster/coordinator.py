"""Keeps Redis told of what this replica holds and wants, and goes on alone when it cannot.

One call is in flight at a time, and carries all that has changed since the last. A request that does not
wait costs two: one for its lease, and one to give that back.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import Self

import orjson

from policies import events
from policies.distributed.allocator import LeasedAllocator
from sidecar.cluster import names
from sidecar.cluster.exchange import Exchange, Timings
from sidecar.cluster.link import FAILURES, Link
from sidecar.dispatcher import Dispatcher
from sidecar.fleet.backend import Backend

log = logging.getLogger("headway")

_UNTRIED = "has not been reached yet"
_MAX_CAUSES_LOGGED = 10


class Coordinator:
    def __init__(
        self,
        link: Link,
        dispatcher: Dispatcher,
        allocator: LeasedAllocator,
        backends: Mapping[str, Backend],
        timings: Timings | None = None,
    ) -> None:
        self.link, self.allocator = link, allocator
        self.problem: str | None = _UNTRIED  # continues "Redis ..."
        self._timings = timings or Timings()
        self.exchange = Exchange(
            allocator,
            dispatcher.send,
            lambda group: names.pool_name(backends[group.backend], group.queue_key),
            self._timings,
        )
        self._logged: set[str] = set()  # the causes of this outage
        self._dispatcher, self._backends = dispatcher, backends
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._closing = False

    async def __aenter__(self) -> Self:
        await self._call(renewal=True)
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
                await self.link.exchange(self.exchange.farewell())
        await self.link.close()

    async def _talk(self) -> None:
        renew_at_s = self._loop.time() + self._timings.renewal_s
        while not self._closing:
            wake_at_s = renew_at_s if self.problem else min(renew_at_s, self.exchange.unmute_at_s)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(wake_at_s):
                    await self._changed.wait()
            self._changed.clear()
            if self._loop.time() >= renew_at_s:
                self.exchange.retry_tenants()  # the replica that filled their limits may have died
                await self._call(renewal=True)
                renew_at_s = self._loop.time() + self._timings.renewal_s
            elif not self.problem:
                await self._call(renewal=False)

    async def _call(self, *, renewal: bool) -> None:
        try:
            if (message := self.exchange.message(self._loop.time(), renewal=renewal)) is None:
                return
            if self.exchange.apply(await self.link.exchange(message), self._loop.time()):
                self._changed.set()
        except FAILURES as error:
            self._go_alone(self.link.describe(error))
        except Exception as error:  # whatever is wrong, requests must not wait for leases that never come
            self._go_alone(f"could not be used ({type(error).__name__} in this replica)", error)
        else:
            if self.problem:
                self.problem = None
                self._logged.clear()
                fields = {"replicas": self.exchange.replicas}
                log.info("sharing the queue through Redis", extra={"fields": fields})

    def _go_alone(self, problem: str, unexpected: Exception | None = None) -> None:
        if problem not in self._logged and len(self._logged) < _MAX_CAUSES_LOGGED:
            self._logged.add(problem)
            message = f"Redis {problem}; going on alone with 1/{self.exchange.replicas} of the shared slots"
            log.warning(message, exc_info=unexpected)
        self.problem = problem
        local = [name for name, each in self._backends.items() if names.is_local(each)]
        self.allocator.go_alone(self.exchange.replicas, dict.fromkeys(local, self.exchange.neighbours))
        self._dispatcher.send(events.Tick())

    def _on_message(self, data: bytes) -> None:
        if not data:
            self.exchange.must_call = True
            self._changed.set()
            return
        with contextlib.suppress(ValueError, KeyError, TypeError):  # not ours, or of another release
            news = orjson.loads(data)
            if news["from"] != self.link.replica:
                self.exchange.hear(news, self._loop.time())
                self._changed.set()
