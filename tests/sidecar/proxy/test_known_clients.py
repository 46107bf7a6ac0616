"""Who a request is taken to be from, and its class, with and without the operator's say."""

import base64
import json

import pytest

from sidecar.clients.table import CLIENTS
from tests.support.client_shapes import SHAPES

KEY = {"Authorization": "Bearer k"}


async def record_of(proxy, shape, headers=None, **fields):
    index = len(proxy.records)
    await SHAPES[shape].send(proxy.post, headers, **fields)
    return await proxy.record(index)


def token(claims):
    return "e30." + base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=") + ".c2ln"


def test_every_known_client_has_a_shape():
    assert {each.name for each in CLIENTS} <= {each.client for each in SHAPES.values()}


async def test_each_shape_has_its_client_and_class(proxy, seen):
    records = {name: await record_of(proxy, name) for name in SHAPES}
    found = {name: (each.client, each.service_class) for name, each in records.items()}
    assert found == {name: shape[:2] for name, shape in SHAPES.items()}


async def test_chat_goes_first_then_agents_then_the_rest(start, backend):
    proxy = await start(preempt="off")
    proxy.post()
    running, arrivals = await backend.next_call(), ["script", "title", "qwen-code", "chat"]
    for name in arrivals:
        await SHAPES[name].send(proxy.enqueue, {"X-Request-Id": name})
    order = []
    for _ in arrivals:
        running.reply()
        order.append((running := await backend.next_call()).header("x-request-id"))
    assert order[:2] == ["chat", "qwen-code"]


@pytest.mark.parametrize(
    ("settings", "headers", "shape", "expected"),
    [
        ({"rules": [{"class": "batch", "path": "/api/*"}]}, {}, "chat", "batch"),
        ({"rules": [{"class": "interactive", "path": "/api/*"}]}, {}, "title", "interactive"),
        ({"rules": [{"class": "batch", "tenant": "127.0.0.1"}]}, {}, "chat", "batch"),
        (
            {"rules": [{"class": "batch", "tenant": "aider@*"}, {"class": "interactive"}]},
            {},
            "aider",
            "batch",
        ),
        ({"rules": [{"class": "batch", "stream": False}]}, {}, "script", "batch"),
        ({"rules": [{"class": "batch", "stream": False}]}, {}, "streaming script", "standard"),
        ({"rules": [{"class": "agent", "stream": True, "tools": True}]}, {}, "aiohttp script", "agent"),
        ({"rules": [{"class": "agent", "tools": True}]}, {}, "script", "standard"),
        ({"rules": [{"class": "batch", "tools": False}]}, {}, "script", "batch"),
        ({}, {"X-Headway-Class": "batch"}, "codex", "batch"),
        ({"other_tenants": {"class": "standard"}}, {}, "chat", "standard"),
        ({"tenants": [{"name": "u1", "class": "batch"}]}, {}, "named chat", "batch"),
        ({"tenants": [{"name": "u1", "weight": 2}]}, {}, "named chat", "interactive"),
        ({"tenants": [{"name": "127.0.0.1", "class": "interactive"}]}, {}, "codex", "interactive"),
        ({"tenants": [{"name": "a", "keys": ["k"]}]}, KEY, "chat", "standard"),
        ({"tenants": [{"name": "a", "keys": ["k"]}]}, KEY, "codex", "standard"),
        ({"tenants": [{"name": "a", "keys": ["k"], "class": "batch"}]}, KEY, "title", "batch"),
        ({"tenants": [{"name": "a", "keys": ["k"], "class": "interactive"}]}, KEY, "script", "interactive"),
        ({"tenants": [{"name": "a", "keys": ["k"], "class": "interactive"}]}, KEY, "title", "standard"),
        *(
            ({"tenants": [{"name": "a", "keys": ["k"], "class": "interactive"}]}, KEY, each, "interactive")
            for each in ("unstreamed page", "Go program")
        ),
        (
            {"tenants": [{"name": "a", "keys": ["k"]}, {"name": "b"}], "anonymous": "b"},
            {},
            "chat",
            "standard",
        ),
    ],
)
async def test_the_operator_and_the_caller_come_before_a_guess(
    start, seen, settings, headers, shape, expected
):
    assert (await record_of(await start(**settings), shape, headers)).service_class == expected


@pytest.mark.parametrize(
    ("headers", "tenant", "name"),
    [
        ({}, "open-webui@127.0.0.1", "open-webui"),
        ({"X-OpenWebUI-User-Id": "u1", "X-OpenWebUI-User-Name": "Zo%C3%AB B"}, "u1", "Zoë B"),
        ({"X-OpenWebUI-User-Jwt": token({"sub": "u2", "name": "Zoë?>"})}, "u2", "Zoë?>"),
        ({"X-Headway-Tenant": "t", "X-OpenWebUI-User-Id": "u1", "X-OpenWebUI-User-Name": "Z"}, "t", ""),
        ({"x-litellm-user_api_key_user_id": "k", "x-litellm-user_api_key_end_user_id": "u3"}, "u3", ""),
        *(
            ({"X-OpenWebUI-User-Jwt": bad}, "open-webui@127.0.0.1", "open-webui")
            for bad in ("x", "a.b.c", "a.!.c", token([1]), token({"sub": 7}))
        ),
    ],
)
async def test_a_person_is_a_tenant_with_a_name(proxy, seen, headers, tenant, name):
    job = (await record_of(proxy, "chat", headers)).job
    assert (job.tenant, job.tenant_name) == (tenant, name)


async def test_a_token_names_a_person_only_with_a_delegates_key(start, seen):
    keys = ["k", {"key": "d", "delegate": True}]
    proxy, person = (
        await start(tenants=[{"name": "a", "keys": keys}]),
        {"X-OpenWebUI-User-Jwt": token({"sub": "u2"})},
    )
    records = [await record_of(proxy, "chat", person | {"Authorization": f"Bearer {each}"}) for each in "kd"]
    assert [each.tenant for each in records] == ["a", "u2"]


@pytest.mark.parametrize(
    ("settings", "tenants"),
    [
        ({}, ["codex@127.0.0.1", "openai@127.0.0.1"]),
        ({"tenants": [{"name": "127.0.0.1"}]}, ["127.0.0.1"] * 2),
        ({"other_tenants": {"max_running": 1}}, ["127.0.0.1"] * 2),
    ],
)
async def test_local_programs_are_tenants_unless_their_address_has_terms(start, seen, settings, tenants):
    proxy = await start(**settings)
    assert [(await record_of(proxy, each)).tenant for each in ("codex", "script")] == tenants
    metrics = (await proxy.admin("/metrics")).text
    assert ('tenant="127.0.0.1"' in metrics, "codex" in metrics) == (True, False)


async def test_another_program_may_look_up_a_local_request(proxy, backend):
    SHAPES["script"].send(proxy.post, {"X-Request-Id": "r"})
    await backend.next_call()
    assert (await proxy.http.get("/headway/requests/r")).json()["state"] == "running"


@pytest.mark.parametrize("field", ["tools", "messages", "options", "stream", "input"])
@pytest.mark.parametrize("value", [None, 7, "x", [7, {"function": 7}, {"name": []}], {"num_ctx": [1]}])
async def test_an_odd_body_from_a_known_client_still_reaches_the_backend(proxy, seen, field, value):
    for shape in ("chat", "named chat", "opencode", "aider", "codex"):
        await record_of(proxy, shape, {"x-codex-turn-metadata": "[{"}, **{field: value})
    assert len(seen) == 5
