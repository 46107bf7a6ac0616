"""One small class and one line in the registry are all that a new engine takes."""

import pytest
from pydantic import ValidationError

from policies.endpoints.capacity import Capacity
from sidecar.engines import registry
from sidecar.engines.base import Engine
from sidecar.tools.doctor import examine
from tests.support.backend import ScriptedBackend
from tests.support.proxy import running_proxy, settings_for


class Toy(Engine):
    kind = "toy"
    newest_checked = "1.0"

    async def recognises(self):
        return "total_slots" in await self.get("/props")

    async def refresh(self):
        self.version = "2.0"

    def capacity(self):
        return Capacity(2)


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(registry, "ENGINES", [Toy, *registry.ENGINES])
    async with ScriptedBackend("llama.cpp") as server:
        yield server


@pytest.mark.parametrize("kind", ["auto", "toy"])
async def test_it_is_detected_or_named_and_its_slots_are_heeded(server, kind):
    async with running_proxy(backends=[{"url": server.url, "kind": kind}], slots="auto") as proxy:
        pending = [proxy.post(), proxy.post()]
        first, second = await server.next_call(), await server.next_call()
        pending.append(await proxy.enqueue())
        first.reply()
        second.reply()
        (await server.next_call()).reply()
        assert [(await each).status_code for each in pending] == [200] * 3
        assert (await proxy.admin("/api/v1/backends")).json()["backends"][0]["kind"] == "toy"


async def test_the_doctor_knows_its_checked_version(server):
    found = {each.subject: each.found for each in await examine(settings_for(server))}
    assert found["backend-1 version"].startswith("2.0 is newer than 1.0")


def test_a_kind_that_is_not_registered_is_refused():
    with pytest.raises(ValidationError, match=r"must be 'auto', .*'vllm' or 'openai'"):
        settings_for(backends=[{"url": "http://127.0.0.1:1", "kind": "toy"}])
