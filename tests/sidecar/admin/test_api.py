from prometheus_client.parser import text_string_to_metric_families

from tests.support.proxy import chat


async def samples(proxy):
    text = (await proxy.admin("/metrics")).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


async def test_queue_lists_waiting_in_order_and_running(proxy, backend):
    proxy.post(chat("50"), headers={"X-Request-Id": "runs"})
    await backend.next_call()
    await proxy.enqueue(chat("900"), headers={"X-Request-Id": "long"})
    await proxy.enqueue(chat("9"), headers={"X-Request-Id": "short", "X-Headway-Tenant": "etl"})
    view = (await proxy.admin("/api/v1/queue")).json()

    short, long = view["waiting"]
    assert short.keys() == {
        "id",
        "tenant",
        "tenant_name",
        "class",
        "model",
        "predicted_tokens",
        "pauses",
        "waited_ms",
        "position",
        "eta_ms",
    }
    assert [short[key] for key in ("id", "tenant", "class", "model")] == ["short", "etl", "standard", "m"]
    assert [(each["position"], each["predicted_tokens"]) for each in (short, long)] == [(1, 9), (2, 900)]
    assert 0 < short["eta_ms"] < long["eta_ms"]
    assert [(each["id"], each["predicted_tokens"]) for each in view["running"]] == [("runs", 50)]


async def test_metrics_count_usage_and_bound_their_labels(proxy, backend):
    async def answer(call):
        call.reply({"usage": {"prompt_tokens": 3, "completion_tokens": 7}})

    backend.handler = answer
    for number in range(150):
        await proxy.post(headers={"X-Headway-Tenant": f't"{number}'})
    found = await samples(proxy)

    output = [
        each for each in found if each.name == "headway_tokens_total" and each.labels["kind"] == "output"
    ]
    assert (len(output), sum(each.value for each in output)) == (101, 150 * 7)
    assert all(each.name.startswith("headway_") for each in found)


async def test_the_token_guards_all_but_probes_and_metrics(start):
    proxy = await start(admin_token="s3")
    for path in ("/healthz", "/readyz", "/metrics"):
        assert (await proxy.admin(path)).status_code == 200
    for token, status in (("s3", 200), ("s4", 401), ("", 401)):
        response = await proxy.admin("/api/v1/queue", headers={"Authorization": f"Bearer {token}".strip()})
        assert response.status_code == status


async def test_off_loopback_the_api_is_closed_without_a_token(start):
    proxy = await start(admin_listen="0.0.0.0:0")
    url = proxy.headway.admin_url.replace("0.0.0.0", "127.0.0.1")
    assert (await proxy.http.get(f"{url}/api/v1/queue")).status_code == 401
    assert (await proxy.http.get(f"{url}/healthz")).status_code == 200


async def test_a_rebound_name_cannot_read_the_api(proxy):
    assert (await proxy.admin("/api/v1/queue", headers={"Host": "evil.example"})).status_code == 403
