"""With keys, what a tenant's request may carry to a backend: no key of ours, no control, and a salt."""

import base64
import gzip
import hashlib
import json

import pytest

from tests.support.proxy import CHAT, chat, eventually

KEY = "sk-alice+/=="
TENANTS = [
    {"name": "alice", "keys": [KEY, "alice"]},
    {"name": "bob", "keys": [f"sha256:{hashlib.sha256(b'sk-bob').hexdigest()}", "bob"]},
    {"name": "red", "keys": ["red"], "cache_group": "team"},
    {"name": "blue", "keys": ["blue"], "cache_group": "team"},
    {"name": "ui", "keys": [{"key": "ui", "delegate": True}]},
    {"name": "shared-ui", "keys": [{"key": "shared-ui", "delegate": True}], "cache_group": "office"},
    {"name": "ops", "keys": ["ops"], "admin": True},
]
LARGE = "word " * 2**20


@pytest.fixture
async def proxy(start):
    return await start(tenants=TENANTS, admin_token="admin-token-0123456789")


@pytest.fixture
def engine(serve, start):
    """Starts a proxy before a backend of some kind, and gives a function that says what reaches it."""

    async def start_engine(kind, tenants=TENANTS):
        backend = await serve("vllm" if kind == "sglang" else kind)
        proxy = await start(backends=[{"url": backend.url, "kind": kind}], tenants=tenants)

        async def forward(key, body=None, path=CHAT, headers=(), **options):
            pending = proxy.post(body, path, headers={"x-api-key": key, **dict(headers)}, **options)
            (call := await backend.next_call()).reply()
            assert (await pending).status_code == 200
            return call

        return forward

    return start_engine


@pytest.mark.parametrize(("method", "path"), [("POST", CHAT), ("GET", "/v1/models"), ("POST", "/tokenize")])
async def test_no_key_of_ours_reaches_the_backend(proxy, seen, method, path):
    carriers = {
        "api-key": KEY,
        "x-goog-api-key": "sk-bob",
        "x-forwarded-authorization": f"Bearer {KEY}",
        "x-upstream-auth": "Basic " + base64.b64encode(f"alice-user:{KEY}".encode()).decode(),
        "cookie": f"theme=dark; token={KEY}",
        "x-config": json.dumps({"api_key": KEY}),
        "referer": "http://localhost/?key=sk-alice%2B%2F%3D%3D&tab=1",
        "x-admin": "admin-token-0123456789",
    }
    headers = {"authorization": f"Bearer {KEY}", "x-kept": "sk-somebody-elses", **carriers}
    query = f"?api-version=1&key=sk-alice%2B%2F%3D%3D&api_key={KEY}&sk-bob&b=2"
    await proxy.http.request(method, path + query, json=chat(), headers=headers)

    (call,) = seen
    assert call.target == f"{path}?api-version=1&b=2"
    assert {name.lower() for name, _ in call.headers}.isdisjoint({"authorization", *carriers})
    assert call.header("x-kept") == "sk-somebody-elses"


async def test_nor_in_a_preflights_query(proxy, seen):
    headers = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    await proxy.http.options(f"{CHAT}?key=sk-bob", headers=headers)
    assert [call.target for call in seen] == [CHAT]


@pytest.mark.parametrize("text", ["hi", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "gzip"])
async def test_a_tenants_keep_alive_is_dropped_however_it_is_spelled(engine, text, packed):
    forward, kept = await engine("ollama"), chat(text, options={"seed": 2**70})
    data = json.dumps(kept | {"keep_alive": 0, "KEEP_ALIVE": -1, "\u212aeep_alive": "1ms"}).encode()
    headers = {"content-encoding": "gzip"} if packed else {}
    call = await forward("alice", None, "/api/chat", headers, content=gzip.compress(data) if packed else data)
    assert (call.json, call.header("content-encoding")) == (kept, None)


async def test_an_admins_keep_alive_and_a_body_with_nothing_to_drop_pass_byte_for_byte(engine):
    forward = await engine("ollama")
    for key, body in (("ops", chat(keep_alive=-1)), ("alice", chat())):
        data = json.dumps(body, indent=3).encode()
        assert (await forward(key, None, "/api/chat", content=data)).body == data


@pytest.mark.parametrize("text", ["hi", LARGE], ids=["small", "large"])
@pytest.mark.slow
async def test_a_body_that_only_the_engine_could_read_is_refused(proxy, seen, text):
    data = json.dumps(chat(text, keep_alive=0))
    padded = json.dumps({**{f"x{number}": 0 for number in range(300)}, **json.loads(data)})
    for content, headers, cause in (
        (data + " trailing", {}, "one JSON object"),
        (data.encode("utf-16"), {}, "UTF-8"),
        (data, {"content-encoding": "br"} if text == "hi" else None, "one JSON object"),
        (" " * 99 + data, {"content-type": "multipart/form-data; boundary=x"}, "one JSON object"),
        (padded, {}, "256 fields"),
    ):
        if headers is not None:
            response = await proxy.post(
                None, "/api/chat", content=content, headers={"x-api-key": "bob", **headers}
            )
            assert (response.status_code, cause in response.text) == (400, True)
    assert not seen


async def test_a_tenant_cannot_choose_the_engines_ids(engine):
    forward = await engine("openai")
    body = chat(rid="", request_id="resp_1", session_params={"id": "s"})
    assert (await forward("alice", body)).json == chat()
    assert (await forward("ops", body)).json == body


async def test_an_images_id_is_its_tenants_own(engine):
    forward = await engine("vllm")
    body = chat([{"type": "image_url", "image_url": None, "uuid": "logo"}])
    calls = [await forward(key, body) for key in ("alice", "alice", "bob")]
    first, again, other = (call.json["messages"][0]["content"][0]["uuid"] for call in calls)
    assert first == again != other


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_each_tenant_has_its_own_salt_unless_it_shares_a_group(engine, kind):
    forward = await engine(kind)

    async def salt(key, **fields):
        return (await forward(key, chat(**fields))).json["cache_salt"]

    alice = await salt("alice")
    assert alice.isalnum() and len(alice) <= 128
    assert await salt(KEY) == alice
    assert await salt("red") == await salt("blue")
    assert await salt("shared-ui", user="a") == await salt("shared-ui", user="b")
    apart = [
        *[await salt(key) for key in ("alice", "bob", "red", "ops", "ui")],
        *[await salt("ui", user=name) for name in ("alice", "carol")],
        await salt("bob", cache_salt=alice),
        await salt("alice", cache_salt="x" * 500),
    ]
    assert len(set(apart)) == len(apart) and max(map(len, apart)) <= 128


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "gzip"])
async def test_a_large_body_is_salted_too(engine, packed):
    forward = await engine("vllm")
    alice = (await forward("alice")).json["cache_salt"]
    data = json.dumps(chat(LARGE, cache_salt=None)).encode()
    headers = {"content-encoding": "gzip"} if packed else {}
    call = await forward("alice", None, CHAT, headers, content=gzip.compress(data) if packed else data)
    assert (call.json, call.header("content-encoding")) == (chat(LARGE, cache_salt=alice), None)


@pytest.mark.parametrize(
    ("kind", "path", "tenants"),
    [("openai", CHAT, TENANTS), ("sglang", "/v1/decisions", TENANTS), ("vllm", CHAT, [])],
)
async def test_no_salt_goes_where_it_would_be_refused_or_without_keys(engine, kind, path, tenants):
    assert (await (await engine(kind, tenants))("alice", path=path)).json == chat()


async def test_placement_expects_a_cached_prompt_only_under_the_same_salt(serve, start):
    async def answer(call):
        call.reply({"usage": {"prompt_tokens": 5000, "completion_tokens": 5}})

    backends = [await serve("vllm"), await serve("vllm")]
    for each in backends:
        each.handler = answer
    proxy = await start(*backends, tenants=TENANTS)
    for key in ("red", "blue", "alice"):
        await proxy.post(chat("word " * 4000), headers={"x-api-key": key})
    await eventually(lambda: len(proxy.records) == 3)
    assert [record.placed_for == "prefix" for record in proxy.records] == [False, True, False]


async def test_a_body_too_padded_to_check_is_refused(proxy, seen):
    padding = {f"{number}" + "\1" * 128: "\1" * 256 for number in range(245)}
    body = {"model": "m", "previous_response_id": "resp_1", "pad": [[]] * 45_000, **padding}
    assert (await proxy.post(body, "/v1/responses", headers={"x-api-key": "bob"})).status_code == 413
    assert not seen


async def test_a_tenant_cannot_override_a_field_by_header(engine):
    forward = await engine("sglang")
    assert (await forward("bob", headers={"X-Override-Rid": "resp_1"})).header("x-override-rid") is None


async def test_media_ids_are_kept_apart_in_documents_and_for_a_delegates_people(engine):
    forward = await engine("vllm")
    body = {"model": "m", "documents": [{"content": [{"type": "image_url", "uuid": "logo"}]}]}
    calls = [await forward("ui", body | {"user": user}, "/v1/rerank") for user in ("carol", "dave")]
    assert len({"logo", *(call.json["documents"][0]["content"][0]["uuid"] for call in calls)}) == 3


async def test_cached_media_cannot_be_named_by_hash(proxy, seen):
    body = {"token_ids": [1], "features": {"mm_hashes": {"image": ["abc"]}}}
    assert (await proxy.post(body, "/inference/v1/generate", headers={"x-api-key": "bob"})).status_code == 403


async def test_speech_may_be_asked_for_by_form(proxy, seen):
    form = {"data": {"input": "hi"}, "files": {"speaker_ref": b"RIFF"}}
    assert (await proxy.http.post("/tts", headers={"x-api-key": "bob"}, **form)).status_code == 200
