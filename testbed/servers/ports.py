"""Ports that stay free until their server is up, and while it is down.

They lie below the range from which the kernel gives ports to other sockets. Each process takes whole blocks
of them, and keeps other processes out of one by holding its first port.
"""

import random
import socket
import threading
from collections.abc import Iterator

_BLOCKS = range(20_000, 32_000, 200)


def _bound(port: int) -> socket.socket | None:
    holder = socket.socket()
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        holder.close()
        return None
    return holder


def _unused_ports() -> Iterator[int]:
    claims = []
    for first in random.SystemRandom().sample(_BLOCKS, len(_BLOCKS)):
        if claim := _bound(first):
            claims.append(claim)
            for port in range(first + 1, first + _BLOCKS.step):
                if probe := _bound(port):
                    probe.close()
                    yield port


_ports = _unused_ports()
_lock = threading.Lock()


def free_port() -> int:
    with _lock:
        if port := next(_ports, None):
            return port
    raise OSError(f"no port is free from {_BLOCKS.start} to {_BLOCKS.stop}")
