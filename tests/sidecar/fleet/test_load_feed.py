import asyncio
import logging

import pytest

from policies import events
from policies.endpoints.capacity import Load
from sidecar.fleet.timings import FleetTimings
from tests.support.proxy import eventually

GOOD = b"vllm:num_requests_running 2\nvllm:num_requests_waiting 3\n"


@pytest.fixture
async def fed(start, serve):
    """A vLLM, the proxy before it, and the loads that the scheduler has been given."""
    vllm, loads = await serve("vllm"), []
    proxy = await start(
        vllm, slots="auto", fleet_timings=FleetTimings(busy_scrape_s=0.01, steady_metrics_s=0.5)
    )
    send = proxy.headway.dispatcher.send

    def spy(event):
        if isinstance(event, events.ReportLoad):
            loads.append(event.load)
        send(event)

    proxy.headway.dispatcher.send = spy
    return vllm, proxy, loads


async def test_an_idle_engine_is_left_alone_until_it_has_work(fed):
    vllm, proxy, loads = fed
    await asyncio.sleep(0.2)
    assert len(loads) <= 1
    vllm.probes["/metrics"] = GOOD
    proxy.post()
    await eventually(lambda: loads.count(Load(2, 3)) >= 5, timeout_s=1.5)
    (entry,) = (await proxy.admin("/api/v1/backends")).json()["backends"]
    assert (entry["kind"], entry["load"]["waiting"], entry["running"]) == ("vllm", 3, 1)


async def test_flapping_metrics_are_one_outage(fed, caplog):
    caplog.set_level(logging.INFO, "headway")
    vllm, proxy, loads = fed
    proxy.post()
    await eventually(lambda: loads)
    for _ in range(3):
        vllm.probes["/metrics"] = b"<html>"
        await eventually(lambda: loads[-1] is None)
        vllm.probes["/metrics"] = GOOD
        await eventually(lambda: loads[-1])
    await eventually(lambda: "metrics are back" in caplog.text)
    assert [each.levelname for each in caplog.records if "its metrics" in each.message] == ["WARNING", "INFO"]


async def test_a_missing_page_is_asked_for_ever_less_often(fed):
    vllm, proxy, _ = fed
    del vllm.probes["/metrics"]
    vllm.probed.clear()
    proxy.post()
    await asyncio.sleep(0.5)
    assert 2 <= sum(call.target == "/metrics" for call in vllm.probed) <= 8
    assert proxy.fleet.backends["backend-1"].metrics_problem
    assert proxy.fleet.ready
