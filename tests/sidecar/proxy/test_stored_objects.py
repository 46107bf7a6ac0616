"""An object asked for by id is found on the backend that made it, and only by the tenant that made it."""

import itertools
import json

import pytest

from tests.support.proxy import CHAT, chat

TENANTS = [
    {"name": "alice", "keys": ["alice"], "allowed_routes": ["* /v1/files*", "* /v1/batches*"]},
    {"name": "bob", "keys": ["bob"], "allowed_routes": ["* /v1/files*", "* /v1/batches*"]},
    {"name": "ui", "keys": [{"key": "ui", "delegate": True}]},
    {"name": "ops", "keys": ["ops"], "admin": True},
]
CONTROL = "/v1/chat/completions/control"
_numbers = itertools.count()


class Store:
    """Keeps what is posted to a collection, with its metadata, as vLLM and SGLang keep responses."""

    def __init__(self):
        self.objects, self.calls = {}, []

    async def __call__(self, call):
        self.calls.append(call)
        body = call.json if call.body.startswith(b"{") else {}
        _, _, collection, *rest = call.target.split("/")
        if call.target == CONTROL:
            return call.reply({"success": body["id"] in self.objects})
        named = rest[0] if rest and call.target != CHAT else None
        wanted = named or body.get("previous_response_id") or body.get("input_file_id")
        if wanted and wanted not in self.objects:
            return call.reply({"error": "not found"}, 404)
        if named:
            return call.reply(self.objects[named])
        made = {"id": f"{collection[:4]}_{next(_numbers)}", "metadata": body.get("metadata")}
        self.objects[made["id"]] = made
        if not body.get("stream"):
            return call.reply(made)
        call.start()
        call.send(b"data: %b\n\n" % json.dumps({"type": "response.completed", "response": made}).encode())
        return call.end()


@pytest.fixture
async def pair(serve):
    backends = [await serve(), await serve()]
    for each in backends:
        each.handler = Store()
    return backends


async def make(proxy, key, path="/v1/responses", headers=(), **fields):
    return await proxy.post(
        {"model": "m", "input": "hi", **fields}, path, headers={"x-api-key": key, **dict(headers)}
    )


async def statuses(proxy, key, made, **headers):
    path, headers = f"/v1/responses/{made}", {"x-api-key": key, **headers}
    responses = [
        await proxy.http.get(path, headers=headers),
        await proxy.http.post(f"{path}/cancel", headers=headers),
        await proxy.http.delete(path, headers=headers),
        *[await make(proxy, key, headers=headers, previous_response_id=made) for _ in range(3)],
        await make(proxy, key, "/v1/responses/input_tokens", headers, previous_response_id=made),
    ]
    return {response.status_code for response in responses}


@pytest.fixture(params=["same replica", "another replica"])
def later(request, start):
    """The proxy that is asked later. One that has restarted knows as little as another."""

    async def proxy_for(first, *backends, **settings):
        return first if request.param == "same replica" else await start(*backends, **settings)

    return proxy_for


@pytest.mark.parametrize("backend_count", [1, 2])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_is_its_makers_alone(start, later, pair, backend_count, stream):
    backends = pair[:backend_count]
    first = await start(*backends, tenants=TENANTS)
    await make(first, "alice", stream=stream, metadata={"topic": "a"})
    ((made, stored),) = [item for each in backends for item in each.handler.objects.items()]
    assert stored["metadata"]["topic"] == "a"
    for each in backends:
        each.handler.objects["input_tokens"] = {}
    proxy = await later(first, *backends, tenants=TENANTS)

    for key in ("bob", "ui", "ops"):
        assert await statuses(proxy, key, made) == {404}
    assert await statuses(proxy, "ui", made, **{"x-headway-tenant": "alice"}) == {404}
    assert sum(call.method != "GET" for each in backends for call in each.handler.calls) == 1
    assert await statuses(proxy, "alice", made) == {200}


async def test_a_tenant_cannot_pass_its_response_off_as_anothers(start, pair):
    first = await start(*pair, tenants=TENANTS)
    bobs = (await make(first, "bob")).json()
    forged = (await make(first, "alice", metadata=bobs["metadata"])).json()
    assert forged["metadata"] != bobs["metadata"]


async def test_a_delegates_people_are_kept_apart(start, later, pair):
    first = await start(*pair, tenants=TENANTS)
    made = (await make(first, "ui", headers={"x-headway-tenant": "carol"})).json()["id"]
    proxy = await later(first, *pair, tenants=TENANTS)
    for person, status in (("dave", 404), ("carol", 200), ("", 200)):
        headers = {"x-api-key": "ui", "x-headway-tenant": person}
        assert (await proxy.http.get(f"/v1/responses/{made}", headers=headers)).status_code == status


async def test_a_response_of_unknown_origin_is_for_admins(start, pair):
    pair[1].handler.objects["resp_old"] = {"id": "resp_old"}
    proxy = await start(*pair, tenants=TENANTS)
    for key, status in (("alice", 404), ("ops", 200), ("alice", 404)):
        assert (await make(proxy, key, previous_response_id="resp_old")).status_code == status


@pytest.mark.parametrize("status", [None, 503])
async def test_a_backend_that_cannot_be_asked_does_not_make_a_response_missing(start, backend, status):
    async def break_off(call):
        call.reply(status=status) if status else call.die()

    backend.handler = break_off
    proxy = await start(tenants=TENANTS)
    assert (await make(proxy, "alice", previous_response_id="resp_1")).status_code == 503


async def test_a_response_that_is_not_stored_gets_no_mark(start, pair):
    proxy = await start(*pair, tenants=TENANTS)
    assert (await make(proxy, "alice", store=False)).json()["metadata"] is None


async def test_without_keys_any_object_is_found_on_its_backend(start, later, pair):
    first = await start(*pair)
    made = {
        path: [(await make(first, "", path)).json() for _ in range(2)]
        for path in ("/v1/responses", "/v1/files")
    }
    proxy = await later(first, *pair)
    for path, objects in made.items():
        for each in objects:
            assert each["metadata"] is None
            path_on, field = (
                (path, "previous_response_id") if "resp" in path else ("/v1/batches", "input_file_id")
            )
            for _ in range(3):
                assert (await make(proxy, "", path_on, **{field: each["id"]})).status_code == 200
            assert (await proxy.http.get(f"{path}/{each['id']}/content")).json() == each


async def test_a_file_on_an_allowed_route_is_its_makers_alone(start, pair):
    proxy = await start(*pair, tenants=TENANTS)
    upload = await proxy.http.post("/v1/files", files={"file": b"x"}, headers={"x-api-key": "alice"})
    made = upload.json()["id"]
    for key, status in (("bob", 404), ("alice", 200)):
        assert (
            await proxy.http.get(f"/v1/files/{made}/content", headers={"x-api-key": key})
        ).status_code == status
        assert (await make(proxy, key, "/v1/batches", input_file_id=made)).status_code == status


async def test_only_its_tenant_steers_an_answer(start, pair):
    proxy = await start(*pair, tenants=TENANTS)
    for _ in range(2):
        made = (await proxy.post(chat(reasoning_control=True), headers={"x-api-key": "alice"})).json()["id"]
        assert (await make(proxy, "bob", CONTROL, id=made)).status_code == 404
        assert (await make(proxy, "alice", CONTROL, id=made)).json() == {"success": True}


async def test_without_keys_another_replica_can_steer_it(start, pair):
    pair[1].handler.objects["chat_1"] = {}
    assert (await make(await start(*pair), "", CONTROL, id="chat_1")).json() == {"success": True}


async def test_an_answer_that_bears_a_responses_id_does_not_take_it_over(start, backend):
    async def same_id(call):
        call.reply({"id": "resp_1"})

    backend.handler = same_id
    proxy = await start(tenants=TENANTS)
    await make(proxy, "alice")
    await make(proxy, "bob", CHAT, reasoning_control=True)
    assert (await statuses(proxy, "alice", "resp_1"), await statuses(proxy, "bob", "resp_1")) == (
        {200},
        {404},
    )
