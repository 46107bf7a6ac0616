"""What a caller with no key, or with an ordinary one, cannot reach."""

import pytest

from tests.support.proxy import CHAT, status_and_body, wire

TENANTS = [{"name": "chat", "keys": ["chat"]}, {"name": "ops", "keys": ["ops"], "admin": True}]
PREFLIGHT = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
CONTROLS = """
    /sleep?level=2 /wake_up /pause /resume /reset_prefix_cache /reset_mm_cache /collective_rpc /abort_requests
    /scale_elastic_ep /update_weights /start_profile /flush_cache /release_memory_occupation /pause_generation
    /resume_memory_occupation /update_weights_from_disk /init_weights_update_group /set_internal_state
    /load_lora_adapter_from_tensors /hicache/storage-backend/clear /configure_logging /get_server_info
    /%73leep /sleep/
"""


@pytest.fixture
async def proxy(start, backend):
    return await start(tenants=TENANTS, backends=[{"url": backend.url, "api_key": "secret"}])


@pytest.mark.parametrize("method", ["POST", "GET"])
async def test_an_engines_controls_need_an_admin(proxy, seen, method):
    for path in CONTROLS.split():
        for key, status in (("chat", 403), ("ops", 200)):
            assert (await proxy.http.request(method, path, headers={"x-api-key": key})).status_code == status
    assert [call.target for call in seen] == CONTROLS.split()


async def test_a_preflight_needs_no_key_and_is_given_none(proxy, seen):
    assert (await proxy.http.options(CHAT, headers=PREFLIGHT)).status_code == 200
    assert (await proxy.http.options(CHAT, headers={"x-api-key": "chat"})).status_code == 200
    assert [call.header("authorization") for call in seen] == [None, "Bearer secret"]


async def test_any_other_options_needs_a_key(proxy, seen):
    async def chunks():
        yield b"a"

    for headers, content in (({}, None), (PREFLIGHT, b"a"), (PREFLIGHT, chunks())):
        assert (
            await proxy.http.request("OPTIONS", CHAT, headers=headers, content=content)
        ).status_code == 401
    assert [(call.body, call.header("authorization")) for call in seen] == [(b"", None)]  # our own preflight


@pytest.mark.parametrize(
    "target",
    [
        "/v1/load_lora_adapter#",
        "/sleep#/../tokenize",
        f"{CHAT}#/../../../tokenize",
        "/lora-%u0061dapters",
        "/v1/load_lora_adapter%0A",
    ],
)
async def test_a_path_that_an_engine_may_read_as_another_is_refused(proxy, seen, target):
    answer = await proxy.raw(wire(path=target, headers="x-api-key: chat\r\nConnection: close\r\n"))
    status, body = status_and_body(answer)
    assert (status, seen) == (400, [])
    assert "path" in body["error"]["message"]


async def test_escapes_in_a_name_or_a_query_pass(proxy, seen):
    target = "/v1/models/a%23b%25u?c=%0A%u#d"
    request = wire(path=target, headers="x-api-key: chat\r\nConnection: close\r\n")
    await proxy.raw(request.replace(b"POST", b"GET"))
    assert [call.target for call in seen] == [target]
