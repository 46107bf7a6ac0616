"""The guard against DNS rebinding. It admits the names that Ollama's own guard does."""

import ipaddress
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from sidecar.http.origin import is_own_address

_LOCAL_PATTERNS = ("", "localhost", "*.localhost", "*.local", "*.internal")


class HostGuard:
    def __init__(self, allowed_patterns: Iterable[str]) -> None:
        patterns = (*_LOCAL_PATTERNS, socket.gethostname(), *allowed_patterns)
        self._patterns = [_without_port(pattern.lower()) for pattern in patterns]
        self.admits = lru_cache(maxsize=64)(self._admits)

    def _admits(self, host_header: str) -> bool:
        host = _without_port(host_header.lower())
        return any(fnmatchcase(host, pattern) for pattern in self._patterns) or _is_nearby_address(host)


def _is_nearby_address(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_private or is_own_address(host)
    except ValueError:
        return False


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
