"""What replicas call things in Redis, so that all agree and no client chooses a name's length."""

import functools
import hashlib
import socket

from policies.queue_key import QueueKey
from sidecar.fleet.backend import Backend
from sidecar.http.origin import is_loopback

MAX_POOLS = 2**14


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def machine() -> str:
    return digest(socket.gethostname())


def is_local(backend: Backend) -> bool:
    """Only the replicas on this machine can reach it."""
    return is_loopback(backend.address or backend.origin.host)


def pool_name(backend: Backend, queue_key: QueueKey) -> str:
    """Replicas may name one server differently, but reach it at the same address."""
    origin, queue = backend.origin, str(queue_key)
    return _pool_name(backend.address or origin.host, origin.port, origin.prefix, queue and digest(queue))


@functools.lru_cache(MAX_POOLS)
def _pool_name(host: str, port: int, path: str, queue: str) -> str:
    if is_loopback(host):
        host = f"{machine()} {'127.0.0.1' if host in ('localhost', '::1') else host}"
    return digest(f"{host} {port} {path} {queue}")
