"""The connection to Redis: the one script, the notifications, and the names of our keys."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from importlib import resources
from typing import Any

import orjson
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    AuthenticationError,
    InvalidResponse,
    NoPermissionError,
    RedisError,
    ResponseError,
)
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import TimeoutError as RedisTimeoutError

from sidecar.http.client import describe_failure
from sidecar.text import printable

log = logging.getLogger("headway")

FORMAT_VERSION = 1
FAILURES = (RedisError, OSError, TimeoutError)
TIMEOUT_S = 1.0
_QUIET_S, _REST_S = 5.0, 0.5
_MAX_REASON_CHARS = 200


class Link:
    def __init__(self, url: str, prefix: str, replica: str) -> None:
        self.replica = replica
        self.prefix = f"{{{prefix}}}:v{FORMAT_VERSION}:"  # the braces put every key in one hash slot
        # A call that is sent twice would charge twice. The client's own timeout uses `wait_for`, which
        # on Python 3.11 can swallow a cancellation, so each caller sets one instead.
        self.redis = Redis.from_url(
            url, retry=Retry(NoBackoff(), 0), socket_connect_timeout=TIMEOUT_S, socket_timeout=None
        )
        self.round_trips = 0
        self._exchange = self.redis.register_script(
            resources.files(__package__).joinpath("exchange.lua").read_text(encoding="utf-8")
        )

    async def exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        """Raises one of FAILURES."""
        self.round_trips += 1
        arguments: list[str | bytes] = [self.prefix, orjson.dumps(message | {"id": self.replica})]
        async with asyncio.timeout(TIMEOUT_S):
            reply: dict[str, Any] = orjson.loads(await self._exchange([f"{self.prefix}replicas"], arguments))
        return reply

    async def listen(self, on_message: Callable[[bytes], None]) -> None:
        """For ever. An empty message says that there may be a grant. One follows each reconnection."""
        was_refused = False
        while True:
            try:
                async with self.redis.pubsub() as channels:
                    async with asyncio.timeout(TIMEOUT_S):
                        await channels.subscribe(f"{self.prefix}wake:{self.replica}", f"{self.prefix}news")
                    await _receive(channels, on_message)
            except NoPermissionError as error:  # an ACL can allow the script and deny the channels
                if not was_refused:
                    log.warning(f"Redis {self.describe(error)}; without its channels, requests wait longer")
                was_refused = True
            except FAILURES:
                pass  # the next exchange fails too, and is reported
            await asyncio.sleep(_REST_S)

    def describe(self, error: BaseException) -> str:
        """Continues "Redis ...", and never holds its password."""
        password = self.redis.connection_pool.connection_kwargs.get("password")
        if isinstance(error, AuthenticationError):
            return "refused the password" if password else "asks for a password"
        if isinstance(error, TimeoutError | RedisTimeoutError):
            return f"did not answer within {TIMEOUT_S:g} s"
        if isinstance(error, InvalidResponse):
            return "answered in another protocol; check its port"
        if isinstance(error, OSError) or isinstance(error.__cause__ or error.__context__, OSError):
            return f"is unreachable ({describe_failure(error)})"
        reason = str(error).replace(password, "***") if password else str(error)
        if "unknown command" in reason:  # Redis quotes its arguments, cut short, and the password may be one
            reason = "unknown command"
        reason = printable(reason[:_MAX_REASON_CHARS])
        if type(error) is RedisConnectionError:  # it hung up; the subclasses are refusals by a live server
            return f"is unreachable ({reason})"
        return f"refused a command ({reason})" if isinstance(error, ResponseError) else f"failed ({reason})"

    async def close(self) -> None:
        with contextlib.suppress(*FAILURES):
            async with asyncio.timeout(TIMEOUT_S):
                await self.redis.aclose()


async def _receive(channels: Any, on_message: Callable[[bytes], None]) -> None:
    """Returns when even a ping goes unanswered."""
    pinged = False
    while True:
        if message := await channels.get_message(timeout=_QUIET_S):
            pinged = False
            if message["type"] != "pong":
                on_message(message["data"] if message["type"] == "message" else b"")
        elif pinged:
            return
        else:
            pinged = True
            await channels.ping()
