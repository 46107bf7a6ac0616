"""Waits that give up quietly."""

import asyncio
import contextlib


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
