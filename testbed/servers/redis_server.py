"""A real Redis."""

import contextlib
import socket
from collections.abc import Sequence

import httpx
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from testbed.servers.installation import (
    REDIS_SERVER,
)
from testbed.servers.process import Server


class Redis(Server):
    """Saves nothing, so it is empty after a restart. `flags` override these, as in `--requirepass WORD`."""

    def __init__(self, *, flags: Sequence[str] = ()) -> None:
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._flags = flags

    def client(self, password: str | None = None) -> redis.Redis:
        return redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0))

    def _command(self) -> list[str]:
        return [
            str(REDIS_SERVER),
            *("--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--appendonly", "no"),
            *self._flags,
        ]

    def _is_ready(self, client: httpx.Client) -> bool:
        # Not PING, since the flags may ask for a password or TLS.
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False
