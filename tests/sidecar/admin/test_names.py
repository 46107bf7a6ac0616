"""People's names are for the admin API alone."""

import logging

from tests.support.proxy import eventually

ADA = {"X-OpenWebUI-User-Id": "u1", "X-OpenWebUI-User-Name": "Ada%20Lovelace"}


async def test_a_name_reaches_the_api_but_neither_the_metrics_nor_the_log(proxy, backend, caplog):
    caplog.set_level(logging.DEBUG, "headway")
    proxy.post(headers=ADA | {"X-Request-Id": "runs"})
    call = await backend.next_call()
    await proxy.enqueue(headers=ADA | {"X-Request-Id": "waits"})
    queue = (await proxy.admin("/api/v1/queue")).json()
    rows = [*queue["running"], *queue["waiting"]]
    for action in ("promote", "cancel"):
        rows.append((await proxy.admin(f"/api/v1/requests/waits/{action}", "POST")).json())
    call.reply()
    await eventually(lambda: len(proxy.records) == 2)
    rows.append((await proxy.admin("/api/v1/requests/runs")).json())
    assert [(row["tenant"], row["tenant_name"]) for row in rows] == [("u1", "Ada Lovelace")] * 5
    (group,) = (await proxy.admin("/api/v1/benefit")).json()["by_tenant"]
    assert (group["name"], group["tenant_name"]) == ("u1", "Ada Lovelace")

    actions = str([vars(each) for each in caplog.records])
    requests = str([each.log_fields() for each in proxy.records])
    for text in (actions, requests, (await proxy.admin("/metrics")).text):
        assert "u1" in text and "Lovelace" not in text
