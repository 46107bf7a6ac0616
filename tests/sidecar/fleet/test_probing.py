"""Our own questions never disturb an answer, and a backend that fails them is judged by its traffic."""

import asyncio
from dataclasses import replace

import pytest

from sidecar.fleet.timings import FleetTimings
from sidecar.telemetry.remote import RemoteFeed
from sidecar.telemetry.snapshot import GPUS_PATH
from sidecar.telemetry.timings import TelemetryTimings
from tests.support.backend import HANGS
from tests.support.proxy import chat, eventually, wire

MODELS, VERSION = "/v1/models", "/api/version"
QUICK = FleetTimings(healthy_probe_s=0.01, unhealthy_probe_s=0.01, detection_s=0.05)
# Only a request or a test makes it check.
ON_DEMAND = FleetTimings(healthy_probe_s=600, unhealthy_probe_s=600, detection_s=600, probe_lead_s=600)


def entry(backend, kind="auto"):
    return {"url": backend.url, "kind": kind}


def watched(proxy):
    return proxy.fleet.backends["backend-1"]


def asked(backend):
    return [call.target for call in backend.probed if call.target != GPUS_PATH]


async def check(proxy, times=2):
    for _ in range(times):
        await proxy.fleet.check_now([watched(proxy)])


@pytest.mark.parametrize(
    ("kind", "setting"), [("openai", "auto"), ("openai", "openai"), ("llama-cpp-python", "auto")]
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
async def test_a_busy_server_is_asked_nothing_until_it_is_idle(start, serve, kind, setting, path):
    backend = await serve(kind)
    proxy = await start(backends=[entry(backend, setting)], fleet_timings=ON_DEMAND)
    pending, call = proxy.post(path=path), await backend.next_call()
    backend.probed.clear()
    await check(proxy)
    assert (asked(backend), watched(proxy).problem) == ([], None)
    call.reply()
    await pending
    await check(proxy)
    assert asked(backend)


@pytest.mark.parametrize("kind", ["ollama", "llama.cpp", "vllm"])
async def test_an_engine_that_is_known_to_take_it_is_probed_while_busy(start, serve, kind):
    proxy = await start(backend := await serve(kind), fleet_timings=ON_DEMAND)
    proxy.post()
    await backend.next_call()
    backend.probed.clear()
    await check(proxy)
    assert set(asked(backend)) - {"/metrics"}


@pytest.mark.parametrize(("header", "polls"), [(b"", 0), (b"X-Headway-Backend: inner\r\n", 1)])
async def test_a_busy_server_is_asked_for_gpus_only_if_it_answers_as_a_sidecar(proxy, backend, header, polls):
    await eventually(lambda: any(call.target == GPUS_PATH for call in backend.probed))
    reader, _ = await proxy.connect(wire())
    (await backend.next_call()).raw(b"HTTP/1.1 200 OK\r\n%b\r\n{" % header)
    await reader.readuntil(b"{")
    before = asyncio.all_tasks()
    RemoteFeed(watched(proxy), TelemetryTimings()).poll(0.0)
    assert len(await asyncio.gather(*asyncio.all_tasks() - before)) == polls


async def test_a_request_lets_a_probe_that_is_on_its_way_finish(start, backend):
    proxy = await start(fleet_timings=ON_DEMAND)
    backend.probes[MODELS] = HANGS
    backend.probed.clear()
    proxy.fleet.check_soon(watched(proxy))
    await eventually(lambda: asked(backend))
    proxy.post()
    await eventually(lambda: proxy.scheduler.running_count)
    await asyncio.sleep(0.05)
    assert backend.calls.empty()
    next(call for call in backend.probed if call.target == MODELS).reply()
    await backend.next_call()


async def test_a_probe_that_times_out_behind_a_request_marks_nothing_down(start, backend):
    proxy = await start(fleet_timings=replace(ON_DEMAND, probe_lead_s=0))
    backend.probes |= {MODELS: HANGS, "/": HANGS}
    watched(proxy).http.timeout = 0.1
    checked = asyncio.create_task(watched(proxy).check())
    await asyncio.sleep(0)
    with watched(proxy).traffic:
        await checked
    assert watched(proxy).problem is None
    await watched(proxy).check()
    assert watched(proxy).problem.startswith("did not answer a probe")


async def test_detecting_a_busy_server_again_does_not_list_its_models(start, backend):
    proxy = await start(backends=[entry(backend)], fleet_timings=ON_DEMAND)
    proxy.post()
    await backend.next_call()
    backend.probed.clear()
    watched(proxy).failed("accepted no connection")
    await check(proxy)
    assert (MODELS in asked(backend), watched(proxy).problem) == (False, None)


@pytest.mark.parametrize(("peers", "listings"), [(0, 0), (1, 1)])
async def test_llama_cpp_python_lists_its_models_only_for_routing_and_once(start, serve, peers, listings):
    backend = await serve("llama-cpp-python")
    proxy = await start(backend, *[await serve() for _ in range(peers)], slots="auto")
    await check(proxy)
    engine = watched(proxy).engine
    assert (engine.kind, engine.version, proxy.fleet.slots(watched(proxy))) == (
        "llama-cpp-python",
        "0.3.16",
        1,
    )
    assert (asked(backend).count(MODELS), engine.has_model("m")) == (listings, bool(listings))


async def test_a_server_that_refuses_every_get_is_not_taken_for_llama_cpp_python(start, backend):
    backend.probes |= {"/extras/tokenize/count": 405, "/openapi.json": 405}
    assert watched(await start(backends=[entry(backend)])).engine.kind == "openai"


@pytest.mark.parametrize("busy", ["a", "ab"])
async def test_a_clients_listing_is_not_passed_to_a_busy_server(start, serve, busy):
    backends = {name: await serve() for name in "ab"}
    for name, backend in backends.items():
        backend.probes[MODELS] = {"object": "list", "data": [{"id": name}]}
    proxy = await start(*backends.values())
    calls = []

    async def handle(call):
        calls.append(call)
        if call.method != "POST":
            call.reply({"data": [{"id": "b"}]}, headers="Access-Control-Allow-Origin: *\r\n")

    for backend in backends.values():
        backend.handler = handle
    for name in busy:
        proxy.post(chat(model=name))
    await eventually(lambda: len(calls) == len(busy))
    response = await proxy.http.get(MODELS, headers={"Origin": "http://ui"})
    assert sorted(each["id"] for each in response.json()["data"]) == ["a", "b"]
    assert response.headers["access-control-allow-origin"] == "*"
    assert sum(call.target == MODELS for call in calls) == 2 - len(busy)


@pytest.mark.parametrize("setting", ["auto", "openai"])
@pytest.mark.parametrize(
    "faults",
    [{VERSION: 502}, {MODELS: 503}, {VERSION: HANGS}, {MODELS: HANGS}, {VERSION: HANGS, MODELS: HANGS}],
    ids=str,
)
async def test_a_gateway_that_fails_probes_is_up_and_takes_everything(start, backend, faults, setting):
    backend.probes |= faults
    proxy = await start(backends=[entry(backend, setting)], slots="auto", fleet_timings=QUICK, detected=False)
    await eventually(lambda: proxy.fleet.ready)
    pending = [proxy.post() for _ in range(20)]
    for call in [await backend.next_call() for _ in pending]:
        call.reply()
    assert {(await each).status_code for each in pending} == {200}
    assert proxy.scheduler.backend("backend-1").capacity.adaptive
    assert (await proxy.admin("/readyz")).status_code == 200


async def test_such_a_gateway_is_not_shunned_for_a_peer(start, backend, serve):
    backend.probes |= {VERSION: 502, MODELS: 503}
    proxy = await start(backend, await serve(), slots="auto", routing="round-robin", detected=False)
    await eventually(lambda: not any(each.problem for each in proxy.fleet.backends.values()))
    proxy.post(), proxy.post()
    await backend.next_call()


@pytest.mark.parametrize("kind", ["openai", "ollama"])
async def test_traffic_overrules_failing_probes_until_it_fails_too(start, serve, kind):
    proxy = await start(backend := await serve(kind), slots="auto", fleet_timings=ON_DEMAND)
    backend.probes = dict.fromkeys([*backend.probes, MODELS, "/"], 502)
    await check(proxy)
    assert watched(proxy).problem == "answers 502"
    pending = proxy.post()
    (await backend.next_call()).reply()
    await pending
    await check(proxy)
    assert watched(proxy).problem is None
    assert proxy.scheduler.backend("backend-1").capacity.adaptive
    pending = proxy.post()
    (await backend.next_call()).reply({}, 502)
    await pending
    await check(proxy)
    assert watched(proxy).problem == "answers 502"


async def test_an_answer_that_began_earlier_does_not_speak_for_an_engine_that_is_going(start, serve):
    proxy = await start(backend := await serve("vllm"), fleet_timings=ON_DEMAND)
    pending, call = proxy.post(), await backend.next_call()
    await asyncio.sleep(0.005)  # the loop's clock counts milliseconds
    backend.probes["/health"] = 503
    await check(proxy)
    call.reply()
    await pending
    assert watched(proxy).problem == "answers 503"


async def test_an_engine_is_identified_later_although_it_is_never_idle(start, serve):
    backend = await serve("ollama")
    version, backend.probes[VERSION] = backend.probes[VERSION], 502
    proxy = await start(backend, slots="auto", fleet_timings=QUICK, detected=False)
    proxy.post()
    await backend.next_call()
    assert not watched(proxy).detected
    backend.probes[VERSION] = version
    await eventually(lambda: watched(proxy).engine.kind == "ollama")


@pytest.mark.parametrize("was_up", [False, True])
async def test_the_first_burst_for_an_ollama_that_has_just_come_up_is_ordered(start, serve, was_up):
    backend = await serve("ollama")
    if not was_up:
        await backend.stop()
    proxy = await start(backend, slots="auto", fleet_timings=ON_DEMAND)
    if was_up:
        await backend.stop()
        await check(proxy)
    await backend.start()
    for _ in range(4):
        proxy.post(chat("900"))
    await eventually(lambda: proxy.scheduler.waiting_count == 3)
    assert [job.queue_key.model for job in proxy.scheduler.running()] == ["m:latest"]
