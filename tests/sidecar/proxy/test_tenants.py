import hashlib

import pytest

from policies.job import Outcome
from tests.support.proxy import CHAT, chat

TENANTS = [
    {"name": "chat", "keys": ["chat-key"], "class": "interactive"},
    {"name": "etl", "keys": [f"sha256:{hashlib.sha256(b'etl-key').hexdigest()}"], "class": "batch"},
    {"name": "ops", "keys": ["ops-key"], "admin": True},
    {"name": "gateway", "keys": [{"key": "gateway-key", "delegate": True}]},
]


def key(name):
    return {"Authorization": f"Bearer {name}-key"}


async def identity(proxy, headers, body=None, path=CHAT):
    index = len(proxy.records)
    await proxy.post(body, path, headers=headers)
    record = await proxy.record(index)
    return record.tenant, record.service_class


async def test_without_keys_headers_are_believed_and_else_the_address(proxy, seen):
    for headers, expected in [
        ({}, ("python-httpx@127.0.0.1", "standard")),
        ({"X-Headway-Tenant": "a", "X-Headway-Class": "Interactive"}, ("a", "interactive")),
        ({"X-OpenWebUI-User-Id": "u1"}, ("u1", "standard")),
        (
            {"x-gateway-inference-fairness-id": "old", "x-llm-d-inference-fairness-id": "new"},
            ("new", "standard"),
        ),
        ({"x-llm-d-inference-objective": "batch"}, ("python-httpx@127.0.0.1", "batch")),
    ]:
        assert await identity(proxy, headers) == expected


async def test_the_key_decides_and_a_header_only_lowers(start, seen):
    proxy = await start(tenants=TENANTS)
    for headers, body, expected in [
        (key("chat") | {"X-Headway-Tenant": "etl"}, chat(user="etl"), ("chat", "interactive")),
        (key("chat") | {"X-Headway-Class": "batch"}, None, ("chat", "batch")),
        ({"x-api-key": "etl-key", "X-Headway-Class": "interactive"}, None, ("etl", "batch")),
        (key("gateway"), None, ("gateway", "standard")),
        (key("gateway"), chat(user="u1"), ("u1", "standard")),
        (key("gateway") | {"X-OpenWebUI-User-Id": "u2"}, chat(user="u1"), ("u2", "standard")),
        (key("gateway"), chat(user="chat"), ("chat", "standard")),
    ]:
        assert await identity(proxy, headers, body) == expected
    assert not any(call.header("Authorization") or call.header("x-api-key") for call in seen)


async def test_a_missing_or_unknown_key_is_401_on_every_route_but_preflights(start, seen):
    proxy = await start(tenants=TENANTS)
    for headers in ({}, key("nobody"), {"x-api-key": TENANTS[1]["keys"][0]}):
        for method, path in (("POST", CHAT), ("GET", "/api/tags"), ("GET", "/headway/requests/1")):
            assert (await proxy.http.request(method, path, headers=headers)).status_code == 401
    assert (seen, proxy.records[0].outcome) == ([], Outcome.UNAUTHORIZED)
    assert (
        await proxy.http.options(CHAT, headers={"Access-Control-Request-Method": "POST"})
    ).status_code == 200


async def test_anonymous_admits_and_the_backend_gets_its_own_key(start, backend, seen):
    proxy = await start(tenants=TENANTS, anonymous="etl", backends=[{"url": backend.url, "api_key": "own"}])
    assert await identity(proxy, key("nobody")) == ("etl", "batch")
    await proxy.http.get("/v1/models", headers=key("chat"))
    assert [call.header("Authorization") for call in seen] == ["Bearer own"] * 2


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("POST", path) for path in ("/api/pull", "/api/pull/", "/api/x/%2e%2e/pull", "/api/generate")),
        ("DELETE", "/api/delete"),
    ],
)
async def test_managing_models_needs_an_admin(start, seen, method, path):
    proxy = await start(tenants=TENANTS)
    for name, status in (("chat", 403), ("gateway", 403), ("ops", 200)):
        headers = key(name) | {"X-Headway-Tenant": "ops"}
        response = await proxy.http.request(
            method, path, json={"model": "m", "keep_alive": 0}, headers=headers
        )
        assert response.status_code == status
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("condition", "matching", "other"),
    [
        ({"tenant": "e*"}, {"headers": {"X-Headway-Tenant": "etl"}}, {}),
        ({"model": "big"}, {"body": chat(model="big:latest")}, {}),
        ({"model": "big:latest"}, {"body": chat(model="BIG")}, {"body": chat(model="big:7b")}),
        ({"model": "big[1m]"}, {"body": chat(model="big[1m]")}, {"body": chat(model="big1")}),
        ({"path": "*/embed*"}, {"path": "/v1/embeddings"}, {}),
        ({"header": {"X-Job": "night*"}}, {"headers": {"x-job": "nightly"}}, {"headers": {"x-job": "day"}}),
        ({"min_prompt_tokens": 100}, {"body": chat("word " * 100)}, {}),
        ({"max_prompt_tokens": 100}, {}, {"body": chat("word " * 100)}),
        ({"prompt_prefix": "### Task"}, {"body": chat("\n### Task: title")}, {"body": chat("a ### Task")}),
        ({"address": "127.0.0.0/8", "model": "m"}, {}, {"body": chat(model="n")}),
    ],
)
async def test_rules_assign_a_class(start, seen, condition, matching, other):
    proxy = await start(
        rules=[{"class": "interactive", "address": "10.0.0.0/8"}, {"class": "batch", **condition}]
    )
    assert (await identity(proxy, **{"headers": {}} | matching))[1] == "batch"
    assert (await identity(proxy, **{"headers": {}} | other))[1] == "standard"


async def test_with_keys_only_a_rule_that_names_tenants_raises_a_class(start, seen):
    rules = [{"class": "interactive", "tenant": "ops"}, {"class": "interactive", "model": "*"}]
    proxy = await start(tenants=TENANTS, rules=rules)
    assert await identity(proxy, key("ops")) == ("ops", "interactive")
    assert await identity(proxy, key("etl")) == ("etl", "batch")


async def test_a_delegates_user_cannot_claim_the_rule_of_another_tenant(start, seen):
    rules = [{"class": "interactive", "tenant": "ops"}, {"class": "batch", "tenant": "u1"}]
    proxy = await start(tenants=TENANTS, rules=rules)
    assert await identity(proxy, key("gateway"), chat(user="ops")) == ("ops", "standard")
    assert await identity(proxy, key("gateway"), chat(user="u1")) == ("u1", "batch")


async def test_a_rate_limit_says_when_to_come_back(start, seen):
    proxy = await start(other_tenants={"requests_per_minute": 2})
    responses = [await proxy.post() for _ in range(3)]
    assert [each.status_code for each in responses] == [200, 200, 429]
    assert 20 < int(responses[2].headers["retry-after"]) <= 30
    assert (await proxy.post(headers={"X-Headway-Tenant": "other"})).status_code == 200


@pytest.mark.parametrize("queue", [{"max_requests": 3}, {"max_bytes": 260}])
async def test_a_full_queue_refuses_the_flooder_not_the_newcomer(start, backend, queue):
    proxy = await start(queue=queue)
    proxy.post()
    running = await backend.next_call()
    flood = [await proxy.enqueue() for _ in range(3)]
    assert (await proxy.post()).status_code == 429
    proxy.post(chat("1"), headers={"X-Headway-Tenant": "newcomer"})
    assert (await flood[-1]).status_code == 429
    running.reply()
    assert (await backend.next_call()).json == chat("1")
