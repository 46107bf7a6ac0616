"""Which pods a Service's EndpointSlices offer."""

import hashlib
import re
from collections.abc import Collection

from sidecar.protocols import Json
from sidecar.protocols.reading import section

_POD_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def ready_pods(slices: Collection[Json]) -> dict[str, str]:
    """Each one's address, by its name. Every replica that sees the same slices gets the same answer."""
    # A dual-stack Service lists each pod once for each family.
    endpoints = _endpoints(slices, "IPv4") or _endpoints(slices, "IPv6")
    # A pod can be in two slices for a moment, and with publishNotReadyAddresses is ready to the last.
    ending = {_pod(each) for each in endpoints if section(each, "conditions").get("terminating")}
    ready = {_pod(each) for each in endpoints if section(each, "conditions").get("ready") is not False}
    names = {address: name for name, address in sorted(ready - ending, reverse=True)}
    return dict(sorted((name, address) for address, name in names.items()))


def _endpoints(slices: Collection[Json], family: str) -> list[Json]:
    of_family = (each for each in slices if each.get("addressType") == family)
    return [endpoint for each in of_family for endpoint in each.get("endpoints") or ()]


def _pod(endpoint: Json) -> tuple[str, str]:
    """A slice written by hand need name no pod. Clients see the name, so it must not be the address."""
    name, address = section(endpoint, "targetRef").get("name", ""), endpoint["addresses"][0]
    if not _POD_NAME.fullmatch(name):
        name = f"endpoint-{hashlib.sha256(address.encode()).hexdigest()[:10]}"
    return name, address
