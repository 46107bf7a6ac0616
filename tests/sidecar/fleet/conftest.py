import pytest


@pytest.fixture
async def ollama(serve):
    backend = await serve("ollama")
    backend.probes |= {path: {"models": [{"name": "m"}]} for path in ("/api/tags", "/api/ps")}
    return backend
