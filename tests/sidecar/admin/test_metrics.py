import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.proxy import chat


async def test_invented_names_add_no_series_and_crowd_out_no_configured_tenant(start, backend):
    async def answer(call):
        call.reply({"usage": {"prompt_tokens": 3, "completion_tokens": 7}})

    async def series_after(names, key="gateway-key"):
        for name in names:
            await proxy.post(chat(model=name, user=name), headers={"Authorization": f"Bearer {key}"})
        text = (await proxy.admin("/metrics")).text
        assert text.replace("\n", "").isprintable()
        samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
        return {(each.name, *sorted(each.labels.items())) for each in samples}

    backend.handler = answer
    gateway = {"name": "gateway", "keys": [{"key": "gateway-key", "delegate": True}]}
    proxy = await start(tenants=[gateway, {"name": "late", "keys": ["late-key"]}])
    full = await series_after(f'\x1b[2J\r\n"}} 1 \\{number}' for number in range(105))
    assert await series_after(f"more-{number}" for number in range(50)) == full

    added = await series_after(["m"], key="late-key") - full
    assert {dict(labels)["tenant"] for _, *labels in added} == {"late"}
    tenants = {dict(labels).get("tenant") for _, *labels in full}
    assert {'\\x1b[2J\\r\\n"} 1 \\0', "(other)"} < tenants


@pytest.mark.parametrize(
    ("host", "token", "sent", "named"),
    [
        ("0.0.0.0", None, None, False),
        ("0.0.0.0", None, "any", False),
        ("0.0.0.0", "right", None, False),
        ("0.0.0.0", "right", "wrong", False),
        ("0.0.0.0", "right", "right", True),
        ("127.0.0.1", "right", None, False),
        ("127.0.0.1", None, None, True),
    ],
)
async def test_tenants_are_named_only_to_who_may_use_the_api(start, backend, host, token, sent, named):
    async def answer(call):
        call.reply({"usage": {"prompt_tokens": 3, "completion_tokens": 7}})

    backend.handler = answer
    proxy = await start(admin_listen=f"{host}:0", admin_token=token)
    for name in ("acme", "acme", "globex"):
        await proxy.post(headers={"X-Headway-Tenant": name})
    await proxy.record(2)
    url = proxy.headway.admin_url.replace(host, "127.0.0.1") + "/metrics"
    for _ in range(2):  # a scrape must change nothing
        text = (await proxy.http.get(url, headers={"Authorization": f"Bearer {sent}"} if sent else {})).text
        assert [each in text for each in ("acme", "globex", "tenant=")] == [named] * 3
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        requests = [each.value for each in samples if each.name == "headway_requests_total"]
        output = [
            each.value
            for each in samples
            if each.name == "headway_tokens_total" and each.labels["kind"] == "output"
        ]
        assert (requests, output) == (([2, 1], [14, 7]) if named else ([3], [21]))
