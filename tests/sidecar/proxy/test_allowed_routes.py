"""An ordinary key gets inference and harmless metadata, and nothing else."""

import pytest
from pydantic import ValidationError

from tests.sidecar.proxy.engine_routes import BY_ID, CLOSED, OPEN, walk
from tests.support.proxy import chat, settings_for, status_and_body, wire

TENANTS = [
    {"name": "chat", "keys": ["chat"]},
    {"name": "ops", "keys": ["ops"], "admin": True},
    {"name": "watch", "keys": ["watch"], "allowed_routes": ["get /slots", "* /custom/*", "GET /props"]},
]
PROPS = {
    "total_slots": 3,
    "default_generation_settings": {"n_ctx": 4096},
    "chat_template": "{{ x }}",
    "model_path": "/home/ops/models/m.gguf",
    "connect_code": "tunnel-secret",
    "ui_settings": {"mcpServers": "token"},
    "added_next_year": "secret",
}


@pytest.fixture
async def proxy(start, backend):
    return await start(tenants=TENANTS, backends=[{"url": backend.url, "api_key": "secret"}])


def send(proxy, key, method, path):
    body = chat() if method in ("POST", "PUT") else None
    return proxy.http.request(method, path, json=body, headers={"x-api-key": key})


def answer_with(backend, body):
    targets = []

    async def answer(call):
        targets.append(call.target)
        call.reply(body)

    backend.handler = answer
    return targets


@pytest.mark.parametrize("engine", OPEN)
async def test_inference_and_metadata_are_open(proxy, seen, engine):
    for route in walk(OPEN[engine]):
        assert (await send(proxy, "chat", *route)).status_code == 200, route
    assert [(call.method, call.target) for call in seen] == list(walk(OPEN[engine]))


@pytest.mark.parametrize("engine", CLOSED)
async def test_every_other_route_is_closed(proxy, seen, engine):
    for method, path in walk(CLOSED[engine]):
        response = await send(proxy, "chat", method, path)
        assert response.status_code == 403, (method, path)
        assert method == "HEAD" or "allowed_routes" in response.text
    assert not seen


async def test_a_route_by_id_finds_nothing_that_the_tenant_did_not_make(proxy, seen):
    for route in walk(BY_ID):
        assert (await send(proxy, "chat", *route)).status_code == 404, route
    assert {call.method for call in seen} == {"GET"}  # to see whose it is


@pytest.mark.parametrize("settings", [{"tenants": TENANTS}, {}], ids=["admin", "no keys"])
@pytest.mark.slow
async def test_an_admin_or_anyone_without_keys_reaches_them_all(start, seen, settings):
    proxy = await start(**settings)
    for route in walk(" ".join([*CLOSED.values(), BY_ID])):
        seen.clear()
        await send(proxy, "ops", *route)
        assert (seen[-1].method, seen[-1].target) == route


async def test_allowed_routes_open_what_they_name_to_that_tenant(proxy, seen):
    for key, method, path, status in (
        ("watch", "GET", "/slots", 200),
        ("watch", "POST", "/custom/a/b", 200),
        ("watch", "POST", "/slots", 403),
        ("watch", "GET", "/slots/0", 403),
        ("chat", "GET", "/slots", 403),
    ):
        assert (await send(proxy, key, method, path)).status_code == status


@pytest.mark.parametrize("prefix", ["/v1/models", "/custom"])
@pytest.mark.parametrize(
    "rest", ["/../../tools", "/%2e%2e/%2e%2e/tools", "/%252e%252e/tools", "/..;/tools", "/..\\tools"]
)
async def test_a_path_cannot_climb_out_of_an_open_one(proxy, seen, prefix, rest):
    request = wire(path=prefix + rest, headers="x-api-key: watch\r\nConnection: close\r\n")
    assert status_and_body(await proxy.raw(request.replace(b"POST", b"GET")))[0] == 403
    assert not seen


@pytest.mark.parametrize("route", ["/slots", "GET slots", "GET /slots?x=1", ""])
def test_a_route_that_could_match_nothing_is_refused(route):
    with pytest.raises(ValidationError, match="a method and a path"):
        settings_for(
            tenants=[{"name": "a", "allowed_routes": [route]}], backends=[{"url": "http://localhost:1"}]
        )


async def test_props_keep_only_what_clients_read(proxy, backend):
    answer_with(backend, PROPS)
    assert (await send(proxy, "chat", "GET", "/props")).json() == {
        "total_slots": 3,
        "default_generation_settings": {"n_ctx": 4096},
        "chat_template": "{{ x }}",
        "model_path": "m.gguf",
    }
    for key in ("ops", "watch"):
        assert (await send(proxy, key, "GET", "/props")).json() == PROPS


async def test_a_routers_list_hides_its_command_lines(proxy, backend):
    status = {"value": "loaded", "args": ["--hf-token", "secret"], "preset": "hf-token = secret"}
    answer_with(backend, {"data": [{"id": "m", "status": status}]})
    for path in ("/models", "/v1/models"):
        listed = (await send(proxy, "chat", "GET", path)).json()
        assert listed == {"data": [{"id": "m", "status": {"value": "loaded"}}]}
    assert "secret" in (await send(proxy, "ops", "GET", "/models")).text


async def test_a_query_can_neither_load_a_model_nor_reload_the_list(proxy, backend):
    targets = answer_with(backend, {"data": []})
    for method, path in (("GET", "/props?autoload=true&model=m"), ("HEAD", "/v1/models?%72eload=1&limit=5")):
        await send(proxy, "chat", method, path)
    assert targets == ["/props?model=m&autoload=false", "/v1/models?limit=5"]
