import asyncio
import socket
import ssl

import pytest
import trustme

from sidecar.config import ConfigError
from sidecar.fleet import sources
from sidecar.fleet.timings import FleetTimings
from sidecar.tools.doctor import examine
from tests.support.proxy import eventually, settings_for


def ports(proxy):
    return {name: backend.origin.port for name, backend in proxy.fleet.backends.items()}


async def served_by(proxy, backend):
    pending = proxy.post()
    (await backend.next_call()).reply()
    return (await pending).headers["x-headway-backend"]


async def test_deleting_one_from_the_middle_cuts_nothing_and_renames_nobody(start, serve):
    a, b, c, d = [await serve() for _ in range(4)]
    proxy = await start(a, b, c)
    pending = [proxy.post() for _ in range(3)]
    calls = [await each.next_call() for each in (a, b, c)]
    proxy.headway.reconfigure(settings_for(a, c, d))
    await eventually(lambda: proxy.fleet.backends["backend-2"].leaving)
    assert await served_by(proxy, d) == "backend-4"
    assert (await proxy.admin("/api/v1/backends/backend-2/undrain", "POST")).status_code == 409

    for call in calls:
        call.reply()
    assert [(await each).status_code for each in pending] == [200] * 3
    await eventually(lambda: "backend-2" not in [each.name for each in proxy.scheduler.backends()])
    assert ports(proxy) == {"backend-1": a.port, "backend-3": c.port, "backend-4": d.port}
    assert (await proxy.admin("/metrics")).status_code == 200


async def test_one_that_is_listed_again_while_it_drains_stays(start, serve):
    a, b = await serve(), await serve()
    proxy = await start(a, b)
    proxy.post(), proxy.post()
    call = await b.next_call()
    for listed, leaving in (((a,), True), ((a, b), False)):
        proxy.headway.reconfigure(settings_for(*listed))
        await eventually(lambda leaving=leaving: proxy.fleet.backends["backend-2"].leaving is leaving)
    call.reply()
    assert await served_by(proxy, b) == "backend-2"


async def test_a_new_url_takes_over_the_name_but_not_the_old_ones_answer_or_state(start, serve):
    old, new = await serve(), await serve()
    proxy = await start(old, slots=2)
    proxy.fleet.affinity.remember("resp_1", "backend-1")
    pending, call = proxy.post(), await old.next_call()
    proxy.headway.reconfigure(settings_for(new, slots=2))
    await eventually(lambda: ports(proxy) == {"backend-1": new.port})
    assert proxy.fleet.affinity.find("resp_1") is None
    assert await served_by(proxy, new) == "backend-1"
    call.reply({"from": "old"})
    assert (await pending).json() == {"from": "old"}
    await eventually(lambda: not old.writers)


async def test_a_reload_cannot_add_the_proxy_itself(proxy, backend, caplog):
    proxy.headway.reconfigure(settings_for(backend, proxy.headway))
    await eventually(lambda: "it is this proxy itself" in caplog.text)
    assert ports(proxy) == {"backend-1": backend.port}


async def test_a_reload_with_bad_certificates_changes_nothing(proxy, tmp_path):
    (file := tmp_path / "ca.pem").write_text("not a certificate")
    bad = settings_for(backends=[{"url": "https://127.0.0.1:1", "ca_file": str(file)}], policy="fifo")
    with pytest.raises(ConfigError, match="cannot use ca_file"):
        proxy.headway.reconfigure(bad)
    assert proxy.headway.settings.policy == "fair"


@pytest.fixture
def dns(monkeypatch):
    """What `pool.test` resolves to; a lookup fails while it is empty."""
    addresses = []

    async def look_up(host):
        if host != "pool.test" or not addresses:
            raise socket.gaierror
        return list(addresses)

    monkeypatch.setattr(sources, "look_up", look_up)
    return addresses


async def test_a_dns_name_is_followed_and_stays_the_name_in_host_and_tls(start, serve, dns, tmp_path, caplog):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("pool.test").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    first = await serve(tls=tls, host="127.0.0.3")
    second = await serve(tls=tls, host="127.0.0.2", port=first.port)
    dns += ["127.0.0.3", "::1"]
    entry = {"url": f"https://pool.test:{first.port}", "name": "pool", "resolve": True, "ca_file": ca_file}
    proxy = await start(backends=[entry], fleet_timings=FleetTimings(refresh_s=0.02))
    assert list(proxy.fleet.backends) == ["pool-1"] and proxy.fleet.ready
    pending, call = proxy.post(), await first.next_call()
    assert {each.header("host") for each in (call, *first.probed)} == {f"pool.test:{first.port}"}

    dns.append("127.0.0.2")
    assert await served_by(proxy, second) == "pool-2"
    dns.clear()
    await asyncio.sleep(0.15)
    assert caplog.text.count("cannot look up") == 1
    assert not any(each.leaving for each in proxy.fleet.backends.values())

    dns.append("127.0.0.2")
    await eventually(lambda: proxy.fleet.backends["pool-1"].leaving)
    call.reply()
    assert (await pending).headers["x-headway-backend"] == "pool-1"
    await eventually(lambda: list(proxy.fleet.backends) == ["pool-2"])


async def test_an_empty_fleet_says_why_and_serves_once_it_has_a_member(start, backend, dns):
    proxy = await start(
        backends=[{"url": f"http://pool.test:{backend.port}", "resolve": True}],
        fleet_timings=FleetTimings(refresh_s=0.02),
    )
    for response in (await proxy.post(), await proxy.http.get("/api/tags"), await proxy.admin("/readyz")):
        assert response.status_code == 503
        assert "there is no backend; backend-1: its name does not resolve" in response.text
    assert [(each.status, each.outcome) for each in proxy.records] == [(503, "backend_failed")]
    assert (await proxy.admin("/api/v1/backends")).json() == {"backends": []}
    assert (await proxy.admin("/metrics")).status_code == 200
    dns.append("127.0.0.1")
    await eventually(lambda: proxy.fleet.ready)
    assert await served_by(proxy, backend) == "backend-1"


async def test_doctor_examines_each_address_of_a_name(backend, dns):
    entry = {"url": f"http://pool.test:{backend.port}", "name": "pool", "resolve": True}
    assert "does not resolve" in (await examine(settings_for(backends=[entry])))[0].found
    dns += ["127.0.0.1", "127.0.0.2"]
    found = {each.subject: each.found for each in await examine(settings_for(backends=[entry]))}
    assert found["pool-1"].endswith("(127.0.0.1)")
    assert "(127.0.0.2) is unreachable" in found["pool-2"]


async def test_the_systems_resolver_gives_addresses():
    assert "127.0.0.1" in await sources.look_up("localhost")
