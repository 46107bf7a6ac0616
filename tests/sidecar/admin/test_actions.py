import asyncio
import logging
import re
import sys

import pytest

from policies.job import Outcome
from policies.ordering import Fifo, ShortestFirst
from tests.support.proxy import chat, eventually

REQUESTS = "/api/v1/requests"


def named(name, service_class="standard"):
    return {"headers": {"X-Request-Id": name, "X-Headway-Class": service_class}}


async def why(proxy, name):
    return (await proxy.admin(f"{REQUESTS}/{name}")).raise_for_status().json()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
async def test_cancelling_tells_the_client_and_frees_the_backend(proxy, backend, caplog, path):
    caplog.set_level(logging.INFO, "headway")
    running = proxy.post(path=path, **named("runs"))
    call = await backend.next_call()
    waiting = await proxy.enqueue(path=path, **named("waits"))
    for name, task in (("waits", waiting), ("runs", running)):
        assert (await proxy.admin(f"{REQUESTS}/{name}/cancel", "POST")).status_code == 200
        response = await task
        error = response.json()["error"]
        message = error if path == "/api/chat" else error["message"]
        assert (response.status_code, message) == (410, "headway: an operator cancelled this request")
    await asyncio.wait_for(call.hung_up.wait(), 5)
    assert proxy.scheduler.is_idle("backend-1") and backend.calls.empty()
    assert [each.outcome for each in proxy.records] == [Outcome.CANCELLED] * 2
    assert caplog.text.count("cancelled, by the admin API") == 2
    assert (await why(proxy, "waits"))["why_waited"][-1] == "An operator cancelled it."
    assert (await proxy.admin(f"{REQUESTS}/runs/cancel", "POST")).status_code == 409
    assert (await proxy.admin(f"{REQUESTS}/nobody/cancel", "POST")).status_code == 404


async def test_a_cancelled_stream_ends_with_an_error_frame(proxy, backend):
    task = proxy.post(chat(stream=True), **named("runs"))
    call = await backend.next_call()
    call.start()
    call.send(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n')
    await eventually(lambda: next(proxy.scheduler.running()).progress.tokens)
    await proxy.admin(f"{REQUESTS}/runs/cancel", "POST")
    assert re.search(r'"a".*data: \{"error".*an operator cancelled', (await task).text, re.DOTALL)


async def test_promoting_and_explaining(proxy, backend):
    proxy.post(**named("runs"))
    call = await backend.next_call()
    await proxy.enqueue(chat("500"), **named("long"))
    await proxy.enqueue(chat("5"), **named("short"))
    await proxy.enqueue(chat("5"), **named("chat", "interactive"))
    await proxy.enqueue(chat("900"), **named("etl", "batch"))
    assert (await why(proxy, "long"))["why_waited"][0] == "It is behind 2 requests for its model."
    assert (await proxy.admin(f"{REQUESTS}/runs/promote", "POST")).status_code == 409
    assert (await proxy.admin(f"{REQUESTS}/etl/promote", "POST")).status_code == 200
    assert (await why(proxy, "etl"))["live"]["position"] == 1
    call.reply()
    for _ in range(4):
        (await backend.next_call()).reply()
    await proxy.record(4)

    assert [each.id for each in proxy.records] == ["runs", "etl", "chat", "short", "long"]
    long = await why(proxy, "long")
    assert long["why_waited"] == [
        "3 requests that came later overtook it: "
        "1 promoted by an operator, 1 of a higher class, 1 expected to be shorter.",
        "When it was first in line, no backend had room for it.",
    ]
    assert long["why_placed"] == ["It went to backend-1: no other backend could have run it."]
    assert (await why(proxy, long["key"]))["finished"]["outcome"] == "completed"
    assert (await why(proxy, "runs"))["why_waited"][0].startswith("It started")


async def test_a_repeated_id_needs_a_key(proxy, backend):
    proxy.post(**named("twin"))
    await backend.next_call()
    second = await proxy.enqueue(**named("twin"))
    assert (await proxy.admin(f"{REQUESTS}/twin/cancel", "POST")).status_code == 409
    (row,) = (await proxy.headway.dashboard.snapshots.take())["waiting"]
    await proxy.admin(f"{REQUESTS}/{row['key']}/cancel", "POST")
    assert (await second).status_code == 410


async def test_a_switch_lasts_until_a_reload_changes_the_policy(proxy):
    headway = proxy.headway
    view = (await proxy.admin("/api/v1/policy", "POST", json={"name": "fifo"})).json()
    assert (view["name"], view["configured"]) == ("fifo", "fair")
    headway.reconfigure(headway.settings.model_copy(update={"preempt": "off"}))
    assert (type(proxy.scheduler.policy), proxy.scheduler.policy.config.pausing) == (Fifo, None)
    headway.reconfigure(headway.settings.model_copy(update={"policy": "sjf"}))
    assert type(proxy.scheduler.policy) is ShortestFirst
    assert (await proxy.admin("/api/v1/policy")).json()["name"] == "sjf"


async def test_a_bad_policy_is_refused_and_never_imported(proxy):
    for body in ({"name": "tabnanny:Whitespace"}, {"name": 3}, {}):
        response = await proxy.admin("/api/v1/policy", "POST", json=body)
        assert response.status_code == 422 and "name" in response.json()["detail"]
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example"},
    ],
)
async def test_no_described_route_serves_another_origin(proxy, headers):
    paths = (await proxy.admin("/api/v1/openapi.json")).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/api/")]
    assert {("post", f"{REQUESTS}/{{key}}/cancel"), ("post", "/api/v1/policy"), ("get", "/api/v1/live")} <= {
        *routes
    }
    for method, path in routes:
        assert paths[path][method]["description"]
        assert (await proxy.admin(path, method, headers=headers)).status_code == 403, path


@pytest.mark.parametrize(
    "browser", [{"User-Agent": "Mozilla/5.0"}, {"User-Agent": "Prometheus/3", "Accept-Language": "en"}]
)
async def test_a_rebound_browser_gets_neither_page_nor_metrics(proxy, browser):
    scraper = {"Host": "other.example"}
    assert (await proxy.admin("/metrics", headers=scraper)).status_code == 200
    for path in ("/", "/metrics"):
        assert (await proxy.admin(path, headers=scraper | browser)).status_code == 403


async def test_without_the_token_the_page_loads_as_a_401(start):
    proxy = await start(admin_token="s3")
    page, allowed = await proxy.admin("/"), await proxy.admin("/", headers={"Authorization": "Bearer s3"})
    assert (page.status_code, allowed.status_code, page.text) == (401, 200, allowed.text)
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    assert (page.headers["x-content-type-options"], page.headers["x-frame-options"]) == ("nosniff", "DENY")
    assets = re.findall(r'(?:src|href)="(static/[^"]+)"', page.text)
    assert {(await proxy.admin(f"/{each}")).status_code for each in assets} == {200}
    assert (await proxy.admin("/static/%2e%2e/api.py")).status_code == 404
    assert (await proxy.admin("/api/v1/openapi.json")).status_code == 401


async def test_a_request_that_reached_the_bound_on_waits_says_so(start, backend):
    proxy = await start(queue={"stretch": 0.01})
    proxy.post()
    running = await backend.next_call()
    await proxy.enqueue(chat("900"), **named("long"))
    (job,), _ = proxy.scheduler.waiting_and_paused()
    await proxy.enqueue(chat("1"), **named("promoted"))
    await proxy.admin(f"{REQUESTS}/promoted/promote", "POST")
    running.reply()
    await backend.next_call()
    await asyncio.sleep(2 * job.state.fcfs_wait_s + 0.01 * job.size_s)
    await proxy.enqueue()  # the queue is looked at when something happens
    assert "bound on waits" in str(await why(proxy, "long"))
