"""Servers shared by the tests that leave them as they found them. Each starts when first asked for."""

import pytest

from testbed.servers import Headway, LlamaServer, Ollama


def behind_headway(server):
    with server, Headway(server.url) as headway:
        yield server, headway


@pytest.fixture(scope="session")
def ollama_pair(real_servers):
    yield from behind_headway(Ollama(max_loaded_models=3))


@pytest.fixture(scope="session")
def llama_pair(real_servers):
    yield from behind_headway(LlamaServer())


@pytest.fixture(scope="session")
def llama_embed_pair(real_servers):
    yield from behind_headway(LlamaServer(model="embed"))
