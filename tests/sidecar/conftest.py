import contextlib

import pytest

from tests.support.backend import ScriptedBackend
from tests.support.children import Children
from tests.support.proxy import running_proxy


def pytest_asyncio_loop_factories(config, item):
    """The loop that `serve` runs on."""
    import uvloop

    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def backend():
    async with ScriptedBackend() as scripted:
        yield scripted


@pytest.fixture
def seen(backend):
    """The calls that reach `backend`, which answers each at once."""
    calls = []

    async def answer(call):
        calls.append(call)
        call.reply()

    backend.handler = answer
    return calls


@pytest.fixture
async def serve():
    """Starts more scripted backends."""
    async with contextlib.AsyncExitStack() as stack:

        async def serve_one(*kind, **options):
            return await stack.enter_async_context(ScriptedBackend(*kind, **options))

        yield serve_one


@pytest.fixture
async def start(backend):
    """Starts a one-slot proxy before `backend`, or before the backends given."""
    async with contextlib.AsyncExitStack() as stack:

        async def start_proxy(*backends, **settings):
            return await stack.enter_async_context(running_proxy(*(backends or [backend]), **settings))

        yield start_proxy


@pytest.fixture
async def children(tmp_path, monkeypatch):
    """Asynchronous, so that the loop's own pipes are open already."""
    return Children(tmp_path, monkeypatch)


@pytest.fixture
async def proxy(start):
    return await start()
