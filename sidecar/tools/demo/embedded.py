"""Runs uvicorn, as the real engines do, on the running event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI


class EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program, which has requests to drain first."""
        yield


@contextlib.asynccontextmanager
async def serving(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=1
    )
    server = EmbeddedServer(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        while not server.started and not task.done():  # uvicorn skips its clean-up if told to exit sooner
            await asyncio.sleep(0.01)
        server.should_exit = True
        await task
