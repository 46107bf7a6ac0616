import socket

import pytest

from sidecar.http.origin import listen_on
from tests.support.backend import ScriptedBackend
from tests.support.proxy import running_proxy


def test_tokens_are_not_held_back_for_an_acknowledgement():
    with (
        listen_on("127.0.0.1:0") as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_starting_the_proxy_raises_the_limit_on_open_files():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, before[1]))
    try:
        async with ScriptedBackend() as backend, running_proxy(backend):
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 512
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
