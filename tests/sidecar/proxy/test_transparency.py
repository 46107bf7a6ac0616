import asyncio
import gzip
import json
import ssl

import pytest
import trustme
import zstandard

from tests.support.backend import NDJSON, ScriptedBackend
from tests.support.proxy import CHAT, chat, eventually, wire


async def test_bytes_and_headers_pass_unchanged_but_for_host_and_hop_by_hop(proxy, backend):
    body = b'{ "z":1,  "messages":[{"role":"user","content":"42 \\u00e9"}], "a":1.50 }'
    headers = {"Origin": "http://app", "Authorization": "Bearer k", "Connection": "X-Hop", "X-Hop": "1"}
    pending = proxy.post(path=f"{CHAT}?a=%2F", content=body, headers=headers | {"X-Request-Id": "mine"})
    call = await backend.next_call()
    call.reply(b'{ "odd" :1}', 201, "Set-Cookie: a\r\nSet-Cookie: b\r\nKeep-Alive: timeout=5\r\n")
    response = await pending

    assert (call.target, call.body) == (f"{CHAT}?a=%2F", body)
    assert call.header("Host") == f"127.0.0.1:{backend.port}"
    assert (call.header("Origin"), call.header("Authorization")) == ("http://app", "Bearer k")
    assert call.header("X-Hop") is call.header("Connection") is None
    assert (response.status_code, response.content) == (201, b'{ "odd" :1}')
    assert response.headers.get_list("set-cookie") == ["a", "b"]
    assert "keep-alive" not in response.headers
    assert response.headers["x-request-id"] == "mine"
    assert response.headers["x-headway-backend"] == "backend-1"
    assert response.headers["x-headway-predicted-tokens"] == "42"
    assert int(response.headers["x-headway-queue-ms"]) >= 0


async def test_each_frame_is_passed_on_as_soon_as_it_is_whole(proxy, backend):
    reader, _ = await proxy.connect(wire(path="/api/chat"))
    call = await backend.next_call()
    call.start(NDJSON)
    call.send(b'{"a":"\xc3')
    assert b"X-Accel-Buffering: no" in await reader.readuntil(b"\r\n\r\n")
    call.send(b'\xa9"}\n{"b"')
    assert await reader.read(100) == b'b\r\n{"a":"\xc3\xa9"}\n\r\n'


async def test_connections_are_kept_alive_on_both_sides(proxy, backend):
    reader, writer = await proxy.connect()
    connections = set()
    for _ in range(3):
        writer.write(wire())
        call = await backend.next_call()
        call.reply(b"done")
        await reader.readuntil(b"done")
        connections.add(call.connection)
    assert len(connections) == 1


async def test_a_kept_connection_that_the_backend_drops_is_replaced(proxy, backend):
    first = proxy.post()
    (await backend.next_call()).reply()
    await first
    second = proxy.post()
    (await backend.next_call()).die()
    (await backend.next_call()).reply(b"again")
    assert (await second).content == b"again"


async def test_an_extra_response_never_reaches_the_next_client(proxy, backend):
    first = proxy.post()
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n"
    (await backend.next_call()).raw(reply + b"1" + reply)
    assert (await first).content == b"1"
    second = proxy.post()
    (await backend.next_call()).reply(b"2")
    assert (await second).content == b"2"


async def test_pipelined_requests_are_answered_in_order(proxy, backend):
    async def echo(call):
        call.reply(call.json["messages"][0]["content"].encode())

    backend.handler = echo
    requests = [wire(chat(f"<{number}>")) for number in range(40)]
    received = await proxy.raw(b"".join(requests) + wire(chat("<end>"), headers="Connection: close\r\n"))
    assert [part.split(b">")[0] for part in received.split(b"<")[1:]] == [
        *(b"%d" % number for number in range(40)),
        b"end",
    ]


@pytest.mark.parametrize("path", [CHAT, "/api/blobs/sha256:0"])
async def test_chunked_body_after_100_continue(proxy, backend, path):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n"
    head += "Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    reader, writer = await proxy.connect(head.encode())
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"2\r\nab\r\n1\r\nc\r\n0\r\nX-Trailer: 1\r\n\r\n")
    call = await backend.next_call()
    assert (call.body, call.header("Expect"), call.header("X-Trailer")) == (b"abc", None, None)


async def test_an_offer_to_upgrade_is_requeued_and_the_body_kept(proxy, backend):
    await proxy.connect(wire(chat("java"), headers="Connection: Upgrade\r\nUpgrade: h2c\r\n"))
    call = await backend.next_call()
    assert (call.json, call.header("Upgrade")) == (chat("java"), None)


async def test_http_1_0_client_gets_an_unchunked_stream(proxy, backend):
    pending = asyncio.create_task(proxy.raw(wire().replace(b"HTTP/1.1", b"HTTP/1.0")))
    call = await backend.next_call()
    call.start()
    call.send(b"data: [DONE]\n\n")
    call.end()
    assert (await pending).endswith(b"Connection: close\r\n\r\ndata: [DONE]\n\n")


async def test_a_body_that_ends_by_closing(proxy, backend):
    pending = proxy.post()
    call = await backend.next_call()
    call.raw(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\nall of it")
    call.die()
    assert (await pending).content == b"all of it"


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("HEAD", "/", None),
        ("GET", "/api/tags", None),
        ("OPTIONS", CHAT, None),
        ("DELETE", "/api/delete", {"model": "m"}),
        ("POST", "/api/show", {"model": "m"}),
        ("POST", "/v1/messages/count_tokens", chat()),
        ("POST", "/api/generate", {"model": "m", "keep_alive": 0}),
        ("POST", "/api/chat", {"model": "m", "messages": [], "keep_alive": "0s"}),
    ],
)
async def test_what_is_not_work_passes_a_full_queue(start, backend, method, path, body):
    proxy = await start(queue={"max_requests": 1})
    proxy.post()
    await backend.next_call()
    await proxy.enqueue()
    pending = asyncio.create_task(proxy.http.request(method, path, json=body))
    call = await backend.next_call()
    call.raw(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n" + (b"" if method == "HEAD" else b"ok"))
    response = await pending
    assert (call.method, call.target) == (method, path)
    assert (response.status_code, response.headers["content-length"]) == (200, "2")


@pytest.mark.parametrize(("path", "content"), [("/invocations", b"{}"), (CHAT, b"not json"), (CHAT, b"[1]")])
async def test_unknown_routes_and_unreadable_bodies_queue_and_reach_the_backend(
    proxy, backend, path, content
):
    proxy.post()
    running = await backend.next_call()
    pending = await proxy.enqueue(path=path, content=content)
    running.reply()
    call = await backend.next_call()
    call.reply({"error": "mine"}, 400)
    response = await pending
    assert (call.body, response.status_code, response.json()) == (content, 400, {"error": "mine"})
    assert "x-headway-predicted-tokens" not in response.headers


async def test_uploads_are_not_limited(start, backend):
    proxy = await start(limits={"max_body_bytes": 1000})
    blob = bytes(range(256)) * 40_000
    pending = proxy.post(path="/api/blobs/sha256:0", content=blob)
    call = await backend.next_call()
    call.reply(status=201)
    assert call.body == blob
    assert (await pending).status_code == 201


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
async def test_a_compressed_body_is_read_and_forwarded_as_it_came(proxy, backend, coding, compress):
    content = compress(json.dumps(chat("77")).encode())
    pending = proxy.post(content=content, headers={"Content-Encoding": coding})
    call = await backend.next_call()
    call.reply()
    assert call.body == content
    assert (await pending).headers["x-headway-predicted-tokens"] == "77"


async def test_a_slow_reader_holds_the_backend_back_and_loses_nothing(start, backend):
    proxy = await start()
    reader, _ = await proxy.connect(wire(headers="Connection: close\r\n"))
    call = await backend.next_call()
    call.start()
    for _ in range(400):
        call.send(b"data: " + b"~" * 100_000 + b"\n\n")
    call.send(b"data: [DONE]\n\n")
    call.end()
    await eventually(lambda: any(each.congested for each in proxy.headway.server.connections))
    await asyncio.sleep(0.2)
    assert call.writer.transport.get_write_buffer_size() > 10_000_000
    assert (await reader.read()).count(b"~") == 40_000_000


async def test_there_is_no_hidden_pool_limit(start, backend):
    proxy = await start(slots=300)
    for _ in range(300):
        await proxy.connect(wire())
    await eventually(lambda: backend.calls.qsize() == 300)
    assert proxy.scheduler.waiting_count == 0


@pytest.mark.parametrize(("suffix", "target"), [("/v1/", CHAT), ("/llm/v1", f"/llm{CHAT}")])
async def test_backend_url_with_a_path(start, backend, suffix, target):
    proxy = await start(backends=[{"url": backend.url + suffix}])
    proxy.post()
    assert (await backend.next_call()).target == target


async def test_https_backend_is_verified(start, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with ScriptedBackend(tls=tls) as secure:
        trusting = await start(backends=[{"url": secure.url, "ca_file": tmp_path / "ca.pem"}])
        pending = trusting.post()
        (await secure.next_call()).reply(b"secret")
        assert (await pending).content == b"secret"

        refused = await (await start(secure)).post()
        assert refused.status_code == 502
        assert "certificate verify failed" in refused.text


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:1", "[::1]:1", "192.168.1.9", "host.docker.internal", "a.lan")),
        *((host, 403) for host in ("evil.example", "localhost.evil.example", "8.8.8.8")),
    ],
)
async def test_host_guard(start, host, status):
    proxy = await start(allowed_hosts=["*.lan"])
    assert (await proxy.http.get("/headway/instance", headers={"Host": host})).status_code == status


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_redirect_never_leads_around_the_proxy(proxy, backend, method):
    elsewhere = "https://example.invalid/login"
    cases = {f"{backend.url}/v1/x?a=1": "/v1/x?a=1", f"{backend.url}//x": "/x", elsewhere: elsewhere}
    for given, shown in cases.items():
        pending = asyncio.create_task(proxy.http.request(method, "/v1/x/?a=1"))
        (await backend.next_call()).reply(status=307, headers=f"Location: {given}\r\n")
        assert (await pending).headers["location"] == shown
