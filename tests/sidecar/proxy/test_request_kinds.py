"""Forms, cheap calls, WebSockets and browsers: each request is treated as what it is."""

import os

import pytest

from tests.support.proxy import CHAT, chat, status_and_body, wire

PAGE = "http://localhost:5173"
CHEAP = """
    /v1/tokenize /v1/detokenize /v1/chat/completions/render /v1/chat/completions/derender /v1/messages/render
    /v1/completions/render /v1/completions/derender /v1/responses/render /v1/chat/completions/control
    /v1/chat/completions/input_tokens /chat/completions/input_tokens /responses/input_tokens
    /v1/streams/lookup
"""
KEYS = [{"name": "a", "keys": ["a"], "requests_per_minute": 1}]


@pytest.mark.parametrize("tenants", [[], [{"name": "a", "keys": ["a"]}]], ids=["no keys", "keys"])
@pytest.mark.parametrize("size_bytes", [10, 5 * 2**20], ids=["small", "large"])
@pytest.mark.slow
async def test_a_form_goes_to_the_model_that_it_names_after_its_file(serve, start, size_bytes, tenants):
    text, ears = await serve("vllm"), await serve("vllm")
    for backend, model in ((text, "text"), (ears, "ears")):
        backend.probes["/v1/models"] = {"data": [{"id": model, "owned_by": "vllm"}]}
    proxy = await start(text, ears, tenants=tenants)
    decoy = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\ntext\r\n'
    form = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n%b\r\n'
        b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nears\r\n--b--\r\n'
    ) % (decoy + os.urandom(size_bytes).replace(b"--b", b""))
    headers = {"content-type": 'multipart/form-data; boundary="b"', "x-api-key": "a"}
    for number in range(3):
        pending = proxy.post(path="/v1/audio/transcriptions", content=form, headers=headers)
        (call := await ears.next_call()).reply({"text": "hello"})
        assert (await pending).status_code == 200 and call.body == form
        record = await proxy.record(number)
        assert (record.model, record.prompt_tokens) == ("ears", 0)


@pytest.mark.parametrize("content_type", ["multipart/form-data", "multipart/form-data; boundary=b"])
async def test_a_broken_form_is_left_to_the_backend(proxy, seen, content_type):
    await proxy.post(
        path="/v1/audio/transcriptions", content=b"--b\r\nno", headers={"content-type": content_type}
    )
    assert [call.body for call in seen] == [b"--b\r\nno"]


async def test_calls_that_count_render_or_steer_pass_a_full_backend(proxy, backend):
    proxy.post()
    await backend.next_call()
    for path in CHEAP.split():
        pending = proxy.post(path=path)
        (call := await backend.next_call()).reply()
        assert ((await pending).status_code, call.target) == (200, path)


@pytest.mark.parametrize(("kind", "passed"), [("llama.cpp", None), ("openai", "c1")])
async def test_a_conversation_id_is_kept_from_llama_server(serve, start, kind, passed):
    proxy = await start(backend := await serve(kind))
    proxy.post(headers={"X-Conversation-Id": "c1"})
    assert (await backend.next_call()).header("x-conversation-id") == passed


@pytest.mark.parametrize("tenants", [[], KEYS], ids=["no keys", "keys"])
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/realtime"])
async def test_a_websocket_upgrade_gets_426(start, seen, tenants, path):
    proxy = await start(tenants=tenants)
    headers = "Upgrade: WebSocket\r\nConnection: Upgrade, close\r\nx-api-key: a\r\n"
    answer = await proxy.raw(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode())
    assert (status_and_body(answer)[0], seen) == (426, [])


@pytest.fixture
def preflights(backend):
    """The backend admits one origin."""
    calls = []

    async def answer(call):
        if call.method == "OPTIONS":
            calls.append(call)
        if call.header("origin") == PAGE:
            call.reply(
                headers=f"Access-Control-Allow-Origin: {PAGE}\r\nAccess-Control-Allow-Credentials: true\r\n"
            )
        else:
            call.reply(status=403 if call.header("origin") else 200)

    backend.handler = answer
    return calls


@pytest.mark.parametrize("origin", [PAGE, "http://elsewhere.invalid"])
async def test_our_refusals_are_readable_only_by_a_page_that_the_backend_admits(start, preflights, origin):
    proxy = await start(tenants=KEYS)
    await proxy.post(headers={"x-api-key": "a"})
    for method, path, key, status in (
        ("GET", "/v1/models", "wrong", 401),
        ("POST", CHAT, "wrong", 401),
        ("POST", "/tools", "a", 403),
        ("POST", CHAT, "a", 429),
        ("GET", "/headway/requests/none", "a", 404),
    ):
        response = await proxy.http.request(
            method, path, json=chat(), headers={"origin": origin, "x-api-key": key}
        )
        assert response.status_code == status
        assert response.headers.get("access-control-allow-origin") == (PAGE if origin == PAGE else None)
        assert ("Retry-After" in response.headers.get("access-control-expose-headers", "")) == (
            origin == PAGE
        )
    assert [call.header("x-api-key") for call in preflights] == [None]


async def test_a_page_can_read_that_the_backend_is_down(proxy, backend, preflights):
    await proxy.http.options(CHAT, headers={"origin": PAGE, "access-control-request-method": "POST"})
    await backend.stop()
    answer = await proxy.raw(wire(headers=f"Origin: {PAGE}\r\nConnection: close\r\n"))
    assert status_and_body(answer)[0] == 502
    assert f"Access-Control-Allow-Origin: {PAGE}\r\nAccess-Control-Allow-Credentials: true".encode() in answer
