"""A client that is pointed at the admin port is told the right one."""

import asyncio

import httpx
import ollama
import openai
import pytest

from tests.support.proxy import chat


@pytest.fixture
async def proxy(start):
    return await start(admin_token="s3")


def hint(proxy):
    return f"headway: this is the admin port; point your client at port {httpx.URL(proxy.headway.url).port}"


@pytest.mark.parametrize("chars", [2, 8_000_000])
async def test_the_official_clients_show_it_with_no_token(proxy, backend, chars):
    url, body = proxy.headway.admin_url, chat("x" * chars)

    def ask():
        with openai.OpenAI(base_url=f"{url}/v1", api_key="any") as client:
            for call in (lambda: client.chat.completions.create(**body), client.models.list):
                with pytest.raises(openai.APIStatusError) as refusal:
                    call()
                assert refusal.value.body["message"] == hint(proxy)
        with ollama.Client(url) as native:
            for call in (
                lambda: list(native.chat(**body, stream=True)),
                native.list,
                lambda: native.pull("m"),
            ):
                with pytest.raises(ollama.ResponseError) as refusal:
                    call()
                assert refusal.value.error == hint(proxy)

    await asyncio.to_thread(ask)
    assert backend.calls.empty()


@pytest.mark.parametrize(
    "route", ["POST /v1/messages", "POST /chat/completions", "POST /api/v1/responses", "GET /props", "PUT /x"]
)
async def test_so_does_any_other_route_of_the_data_port(proxy, route):
    method, path = route.split()
    response = await proxy.admin(path, method)
    assert (response.status_code, response.json()["error"]["message"]) == (421, hint(proxy))


async def test_it_keeps_its_own_routes_and_lets_ollamas_command_get_as_far_as_the_error(proxy):
    token = {"Authorization": "Bearer s3"}
    for path in (await proxy.admin("/api/v1/openapi.json", headers=token)).json()["paths"]:
        assert (await proxy.admin(path, "PATCH")).status_code == 405
    for path in ("/favicon.ico", "/api/v1/queues"):
        assert (await proxy.admin(path)).status_code == 404
    assert (await proxy.admin("/", "HEAD")).status_code == 200
