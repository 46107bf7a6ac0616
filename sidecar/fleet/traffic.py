"""Keeps our own questions apart from clients' requests, for a server that may not take both at once."""

import asyncio
import contextlib
from collections.abc import Iterator

import httpx

from sidecar.fleet.waiting import wait_at_most


class Busy(Exception):
    """A question was not asked, or went unanswered, because clients' requests were in the way."""


class Traffic:
    """As a context manager, it counts one request for as long as that is on the server."""

    def __init__(self, probe_lead_s: float) -> None:
        self.in_flight = 0
        self.is_probing = False
        self._probe_lead_s = probe_lead_s
        self._begun = 0
        self._probe_over, self._lead_until_s = asyncio.Event(), 0.0

    def __enter__(self) -> None:
        self.in_flight += 1
        self._begun += 1

    def __exit__(self, *exc_info: object) -> None:
        self.in_flight -= 1

    @contextlib.contextmanager
    def lull(self) -> Iterator[None]:
        """Around a probe. Raises Busy."""
        if self.in_flight:
            raise Busy
        begun, self.is_probing = self._begun, True
        self._lead_until_s = asyncio.get_running_loop().time() + self._probe_lead_s
        self._probe_over.clear()
        try:
            yield
        except httpx.TimeoutException:
            if self._begun != begun:
                raise Busy from None
            raise
        finally:
            self.is_probing = False
            self._probe_over.set()

    async def let_probe_lead(self) -> None:
        """A request that overtook the probe would be running by the time that it arrived."""
        await wait_at_most(self._probe_over, self._lead_until_s - asyncio.get_running_loop().time())
