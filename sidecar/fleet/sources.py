"""Where backends come from. Each entry under `backends` is a source, which supplies a set of servers."""

import asyncio
import logging
import socket
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from sidecar.config import BackendSettings
from sidecar.fleet.kubernetes import ApiError, list_slices, watch_slices
from sidecar.fleet.pods import ready_pods
from sidecar.fleet.timings import FleetTimings
from sidecar.http.client import describe_failure
from sidecar.http.origin import Origin
from sidecar.protocols import Json

log = logging.getLogger("headway")

_LOOKUP_TIMEOUT_S = 2.0

Identity = tuple[object, ...]


@dataclass(frozen=True, slots=True)
class Member:
    settings: BackendSettings
    address: str | None = None  # to connect to, in place of the URL's host
    name: str | None = None  # its own, which every replica knows it by

    @property
    def identity(self) -> Identity:
        """A change to any of this makes it another backend."""
        settings = self.settings
        return settings.name, settings.url, settings.kind, settings.ca_file, self.address


class Source:
    """The one server at a URL."""

    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.problem: str | None = None  # why it may be out of date

    def members(self) -> Sequence[Member]:
        return [Member(self.settings)]

    async def refresh(self) -> None:
        """Brings `members` up to date. Never raises."""

    async def follow(self, on_change: Callable[[], None], timings: FleetTimings) -> None:
        """For one that hears of changes, and so need not wait for `refresh`. Runs until it is cancelled."""


class DnsName(Source):
    """Every address of the URL's host."""

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._addresses: list[str] = []

    def members(self) -> Sequence[Member]:
        return [Member(self.settings, address) for address in self._addresses]

    async def refresh(self) -> None:
        was_failing, fields = self.problem is not None, {"url": self.settings.url}
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                addresses = await look_up(Origin.parse(self.settings.url).host)
            self.problem = None if addresses else "its name has no address"
        except TimeoutError:
            self.problem = f"its name did not resolve within {_LOOKUP_TIMEOUT_S:g} s"
        except OSError as error:
            self.problem = describe_failure(error)
        if self.problem is None:
            # A server with both kinds of address must not count twice.
            self._addresses = sorted({each for each in addresses if ":" not in each} or set(addresses))
            if was_failing:
                log.info("a backend's name resolves again", extra={"fields": fields})
        elif not was_failing:
            kept = f"keeping its {len(self._addresses)} known addresses"
            log.warning(f"cannot look up a backend: {self.problem}; {kept}", extra={"fields": fields})


class Service(Source):
    """The ready pods of a Kubernetes Service. While the API cannot be read, the last ones known stay."""

    def __init__(self, settings: BackendSettings, service: str) -> None:
        super().__init__(settings)
        self._service = service
        self._slices: dict[str, Json] = {}  # by name
        self._version: str | None = None  # where a watch can go on from
        self._failure: ApiError | None = None
        self._asked = False

    def members(self) -> Sequence[Member]:
        pods = ready_pods(self._slices.values())
        return [Member(self.settings, address, name) for name, address in pods.items()]

    async def refresh(self) -> None:
        if not self._asked:
            self._asked = True
            try:
                await self._list()
            except Exception as error:
                self._failed(error)

    async def follow(self, on_change: Callable[[], None], timings: FleetTimings) -> None:
        retry_s = first_s = timings.first_watch_retry_s
        while True:
            try:
                if self._version is None:
                    await self._list()
                    on_change()
                await self._watch(on_change)
            except Exception as error:
                self._version = None
                if not (isinstance(error, ApiError) and error.status == HTTPStatus.GONE):
                    retry_s = min(2 * retry_s, timings.max_watch_retry_s) if self._failure else first_s
                    self._failed(error)
            await asyncio.sleep(retry_s if self._failure else first_s)

    async def _list(self) -> None:
        listing = await list_slices(self._service)
        self._take({each["metadata"]["name"]: each for each in listing["items"] or ()})
        self._version = listing["metadata"]["resourceVersion"]

    async def _watch(self, on_change: Callable[[], None]) -> None:
        async with watch_slices(self._service, self._version or "") as events:
            if self._failure:  # only now, since it may be allowed to list but not to watch
                self._failure = None
                self._take(self._slices)
                log.info(f"following the Service {self._service} again")
            async for event in events:
                metadata = event["object"]["metadata"]
                if event["type"] != "BOOKMARK":
                    slices = self._slices | {metadata["name"]: event["object"]}
                    if event["type"] == "DELETED":
                        del slices[metadata["name"]]
                    self._take(slices)
                    on_change()
                self._version = metadata["resourceVersion"]

    def _take(self, slices: dict[str, Json]) -> None:
        pods = ready_pods(slices.values())  # first, so that slices which cannot be read replace nothing
        self._slices = slices
        if not self._failure:
            self.problem = None if pods else f"the Service {self._service} has no ready pod"

    def _failed(self, error: Exception) -> None:
        """One line for an outage, and another only if it turns out to be a refusal."""
        if not isinstance(error, ApiError):
            error = ApiError(f"the Kubernetes API's answer cannot be read ({type(error).__name__})")
        is_refusal = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        if self._failure is None or (is_refusal and error.status != self._failure.status):
            kept = f"keeping its {len(self.members())} known pods"
            log.warning(f"cannot follow the Service {self._service}: {error}; {kept}")
        self._failure, self.problem = error, str(error)


async def look_up(host: str) -> Collection[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


def source_for(settings: BackendSettings, before: Collection[Source]) -> Source:
    """A DNS name or a Service keeps the addresses that it had before a reload."""
    if settings.service:
        service = Service(settings, settings.service)
        for old in before:
            if isinstance(old, Service) and old.settings.service == settings.service:
                service._slices, service._version, service._asked = old._slices, old._version, old._asked
                service._failure, service.problem = old._failure, old.problem
        return service
    if not settings.resolve:
        return Source(settings)
    source = DnsName(settings)
    for old in before:
        if isinstance(old, DnsName) and old.settings.url == settings.url:
            source._addresses, source.problem = old._addresses, old.problem
    return source
