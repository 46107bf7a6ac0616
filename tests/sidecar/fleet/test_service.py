"""Faults that a real API server does not produce on demand. tests/k8s has the real one."""

import asyncio
import functools
import json
import ssl

import httpx
import pytest
import trustme

from sidecar.config import BackendSettings
from sidecar.fleet.pods import ready_pods
from sidecar.fleet.timings import FleetTimings
from tests.support.backend import ScriptedBackend
from tests.support.pods import endpoint, endpoint_slice, mount_account
from tests.support.proxy import eventually, settings_for

A, B = endpoint("pod-a", "127.0.0.1"), endpoint("pod-b", "127.0.0.2")


class ScriptedApi(ScriptedBackend):
    """Answers lists itself, and hands each open watch to the test."""

    def __init__(self, tls):
        super().__init__(tls=tls)
        self.slices, self.watch_status, self.lists = [endpoint_slice("one", A)], 200, 0

    def _route(self, call):
        if "watch=" not in call.target:
            self.lists += 1
            call.reply({"metadata": {"resourceVersion": "1"}, "items": self.slices})
        elif self.watch_status != 200:
            call.reply(status=self.watch_status)
        else:
            call.start("application/json")
            self.calls.put_nowait(call)


def tell(watch, kind, subject, version="2"):
    subject = subject | {"metadata": subject.get("metadata", {}) | {"resourceVersion": version}}
    line = json.dumps({"type": kind, "object": subject}).encode() + b"\n"
    watch.send(line[:9]), watch.send(line[9:])


def warnings(caplog):
    return [each.message for each in caplog.records if "cannot follow" in each.message]


@pytest.fixture
def start(start):
    return functools.partial(
        start, fleet_timings=FleetTimings(first_watch_retry_s=0.01, max_watch_retry_s=0.02)
    )


@pytest.fixture
async def api(monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    async with ScriptedApi(tls) as server:
        pem = authority.cert_pem.bytes().decode()
        mount_account(monkeypatch, tmp_path, api_port=server.port, authority=pem, token="t1", namespace="own")
        yield server


@pytest.fixture
async def pool(backend, serve):
    await serve(host="127.0.0.2", port=backend.port)
    return [{"url": f"http://pool:{backend.port}", "service": "pool"}]


def test_each_ready_pod_counts_once():
    slices = [
        endpoint_slice("one", A, endpoint("starting", "10.0.0.3", ready=False), endpoint("old", "10.0.0.4")),
        endpoint_slice("two", A, B, endpoint("old", "10.0.0.4", ready=True, terminating=True)),
        endpoint_slice("six", endpoint("pod-a", "fd00::1"), family="IPv6"),
        endpoint_slice("empty"),
    ]
    assert ready_pods(slices) == {"pod-a": "127.0.0.1", "pod-b": "127.0.0.2"}
    assert ready_pods(slices[2:]) == {"pod-a": "fd00::1"}


@pytest.mark.parametrize("pod", [None, "a\r\nSet-Cookie: b"])
def test_an_endpoint_with_no_usable_name_gets_one_that_hides_its_address(pod):
    (name,) = ready_pods([endpoint_slice("one", endpoint(pod, "10.0.0.1"))])
    assert name.removeprefix("endpoint-").isalnum()


@pytest.mark.parametrize("entry", [{"service": "a/b/c"}, {"service": "../x"}, {"resolve": True}])
def test_a_bad_entry_is_refused(entry):
    with pytest.raises(ValueError, match="service"):
        BackendSettings.model_validate({"url": "http://pool:1", "service": "pool"} | entry)


async def test_a_terminating_pod_finishes_its_answer_and_gets_no_other(api, pool, start, backend):
    proxy = await start(backends=pool, slots=2)
    pending, call, watch = proxy.post(), await backend.next_call(), await api.next_call()
    assert call.header("host") == f"pool:{backend.port}"
    tell(watch, "MODIFIED", endpoint_slice("one", A | {"conditions": {"terminating": True}}, B))
    await eventually(lambda: "pod-b" in proxy.fleet.backends, timeout_s=2)
    second = proxy.post()
    await eventually(lambda: proxy.scheduler.backend("pod-b").running_count)
    call.reply()
    assert (await pending).headers["x-headway-backend"] == "pod-a"
    await eventually(lambda: list(proxy.fleet.backends) == ["pod-b"])

    second.cancel()
    tell(watch, "DELETED", endpoint_slice("one", B))
    await eventually(lambda: not proxy.fleet.backends, timeout_s=2)
    assert "the Service pool has no ready pod" in (await proxy.admin("/readyz")).text


async def test_a_watch_goes_on_where_it_ended_or_lists_again_if_it_expired(
    api, pool, start, tmp_path, caplog
):
    proxy, watch = await start(backends=pool), await api.next_call()
    (tmp_path / "token").write_text("t2")
    tell(watch, "BOOKMARK", {}, version="7")
    watch.end()
    watch = await api.next_call()
    assert (httpx.URL(watch.target).params["resourceVersion"], api.lists) == ("7", 1)
    assert watch.header("authorization") == "Bearer t2"

    api.slices = [endpoint_slice("two", B)]
    tell(watch, "ERROR", {"kind": "Status", "code": 410})
    await eventually(lambda: list(proxy.fleet.backends) == ["pod-b"], timeout_s=2)
    assert not warnings(caplog)


async def test_an_outage_keeps_the_pods_even_over_a_reload_and_costs_one_line(api, pool, start, caplog):
    proxy = await start(backends=pool)
    await api.next_call()
    await api.stop()
    await eventually(lambda: warnings(caplog))
    proxy.headway.reconfigure(settings_for(backends=pool, slots=3))
    await asyncio.sleep(0.2)
    assert (await proxy.admin("/readyz")).status_code == 200
    api.slices = [endpoint_slice("one", A, B)]
    await api.start()
    await eventually(lambda: len(proxy.fleet.backends) == 2, timeout_s=2)
    assert len(warnings(caplog)) == 1


async def test_a_role_that_may_list_but_not_watch_is_named_once(api, pool, start, caplog):
    api.watch_status = 403
    await start(backends=pool)
    await eventually(lambda: api.lists > 3)
    (warning,) = warnings(caplog)
    assert "list and watch endpointslices.discovery.k8s.io in the namespace own" in warning


async def test_two_entries_can_list_one_pod(api, pool, start, serve):
    other = {"url": f"http://pool:{(await serve()).port}", "service": "pool", "name": "small"}
    proxy = await start(backends=[*pool, other])
    assert list(proxy.fleet.backends) == ["pod-a", "pod-a.small"]


async def test_outside_a_cluster_it_starts_and_says_why_it_has_no_backend(pool, start, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    proxy = await start(backends=pool)
    assert "only in a Kubernetes pod" in (await proxy.admin("/readyz")).text
