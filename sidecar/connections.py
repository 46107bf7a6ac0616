"""Keeps a port's connections within its share of the open files, and one caller from having them all."""

import asyncio
import functools
import logging
import math
from collections.abc import Callable

from policies.shares import Holder, Holders, Shares
from sidecar.http.messages import RequestHead
from sidecar.http.open_files import Room
from sidecar.http.server import ClientConnection

log = logging.getLogger("headway")

_IDLE_S = 1.0  # also the time between searches for such connections, since each visits them all
_WARNING_INTERVAL_S = 60.0
# A waiting request needs only half a place: it takes the socket of one that ends. But slots can be added.
_UNUSED_SHARE_OF_PLACE = 0.375


@functools.lru_cache(maxsize=1024)
def by_address(peer: str, weight: float = 1.0) -> Holders:
    return (Holder(f"address {peer}", weight),)


def _anyone(_: RequestHead, peer: str) -> Holders:
    return *by_address(peer), Holder("")


class ConnectionLimit:
    """`identify` gives None for a request that lacks a key it needs. Until then only the address is known."""

    def __init__(self, room: Room, identify: Callable[[RequestHead, str], Holders | None] = _anyone) -> None:
        self._room, self._identify = room, identify
        self._inside: Shares[ClientConnection] = Shares()
        self._outside: Shares[ClientConnection] = Shares()  # those with no place, held to be told so
        self._unidentified: dict[ClientConnection, RequestHead] = {}
        self._next_search_s = self._next_warning_s = -math.inf

    def arrive(self, connection: ClientConnection) -> None:
        """One that finds no place is judged when its request comes, and says who it is."""
        if self._has_room():
            self._inside.put(connection, by_address(connection.peer))
        else:
            self._put_outside(connection)

    def lets_in(self, connection: ClientConnection, head: RequestHead) -> bool:
        """For each request. The connection counts against whoever sent its latest."""
        if connection in self._inside:
            self._unidentified[connection] = head  # who sent it matters only once room has run out
            return True
        self._identify_all()
        holders = self._holders_of(connection, head)
        self._outside.discard(connection)
        while not self._has_room():
            victim = next(filter(self._gives_way, self._inside.victims(holders)), None)
            self._put_outside(victim or connection)
            if victim is None:
                return False
        self._inside.put(connection, holders)
        return True

    def leave(self, connection: ClientConnection) -> None:
        """Its place is free now, though its socket may close only in the loop's next turn."""
        self._inside.discard(connection)
        self._outside.discard(connection)
        self._unidentified.pop(connection, None)

    def _holders_of(self, connection: ClientConnection, head: RequestHead) -> Holders:
        return self._identify(head, connection.peer) or by_address(connection.peer)

    def _identify_all(self) -> None:
        for connection, head in self._unidentified.items():
            if (holders := self._holders_of(connection, head)) != self._inside.holders_of(connection):
                self._inside.put(connection, holders)
        self._unidentified.clear()

    def _gives_way(self, connection: ClientConnection) -> bool:
        if connection.give_way():
            return True
        # With no key it can have no answer to lose, only refusals that it does not read.
        if is_stranger := self._inside.holders_of(connection) == by_address(connection.peer):
            connection.abort()
        return is_stranger

    def _has_room(self) -> bool:
        if not self._is_full():
            return True
        now_s = asyncio.get_running_loop().time()
        if now_s >= self._next_search_s:
            self._next_search_s = now_s + _IDLE_S
            for idle in [each for each in self._inside if each.idle_s() >= _IDLE_S]:
                self.leave(idle)
                idle.close_when_idle()
        return not self._is_full()

    def _is_full(self) -> bool:
        return len(self._inside) - _UNUSED_SHARE_OF_PLACE * self._room.count_waiting() >= self._room.served

    def _put_outside(self, connection: ClientConnection) -> None:
        """Room for it is made first, so that its own refusal can still be written."""
        self._inside.discard(connection)
        if len(self._outside) >= max(self._room.turned_away, 1):
            self.leave(oldest := self._outside.oldest_of_largest())
            oldest.turn_away_now()
        self._outside.put(connection, by_address(connection.peer))
        if (now_s := asyncio.get_running_loop().time()) >= self._next_warning_s:
            self._next_warning_s = now_s + _WARNING_INTERVAL_S
            log.warning("refusing connections near the limit on open files; raise it with ulimit -n")
