import asyncio
import functools
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest
from prometheus_client.parser import text_string_to_metric_families

from policies.endpoints.capacity import Condition
from sidecar.telemetry.snapshot import GPUS_PATH
from sidecar.telemetry.timings import TelemetryTimings
from tests.support.nvml import build, no_nvml
from tests.support.proxy import eventually, settings_for

THERMAL = pynvml.nvmlClocksEventReasonSwThermalSlowdown
quick = functools.partial(TelemetryTimings, interval_s=0.02, idle_sidecar_s=0.05)


@pytest.fixture
def start(start):
    return functools.partial(start, telemetry_timings=quick())


def track(proxy, name="backend-1"):
    return proxy.headway.monitor.tracks[name]


def told(proxy, name="backend-1"):
    return proxy.scheduler.backend(name).condition


def asked(backend):
    return sum(call.target == GPUS_PATH for call in backend.probed)


async def view(proxy):
    return (await proxy.admin("/api/v1/backends")).json()["backends"][0]


async def gpu_metrics(proxy):
    families = text_string_to_metric_families((await proxy.admin("/metrics")).text)
    return {
        (each.name.removeprefix("headway_gpu_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
        if each.name.startswith("headway_gpu_")
    }


def throttle(gpu):
    gpu.reasons, gpu.clock_mhz = THERMAL, 500


async def test_a_loopback_backend_shows_this_machines_gpus(start, nvml):
    throttle(nvml.gpus[1])
    nvml.gpus[1].mig, nvml.gpus[1].corrected = True, 5
    proxy = await start(gpu="auto")
    await eventually(lambda: told(proxy).speed_share == 0.25)
    shown, metrics = await view(proxy), await gpu_metrics(proxy)
    assert [gpu["throttles"] for gpu in shown["gpus"]] == [[], ["thermal"]]
    assert (shown["condition"]["speed_share"], shown["recent_means"]["power_w"]) == (0.25, 625)
    assert metrics["utilisation_ratio", "backend-1", "0"] == 0.4
    assert ("utilisation_ratio", "backend-1", "1") not in metrics
    assert metrics["clock_hertz", "backend-1", "1"] == 5e8
    assert metrics["throttled", "backend-1", "1", "thermal"] == 1
    assert metrics["ecc_errors_total", "backend-1", "1", "corrected"] == 5
    assert (metrics["speed_ratio", "backend-1"], metrics["failing", "backend-1"]) == (0.25, 0)


async def test_gpu_off_leaves_nvml_alone(start, backend, nvml):
    proxy = await start(gpu="off")
    await eventually(lambda: asked(backend))
    assert (nvml.calls, (await view(proxy))["gpus"]) == (0, [])


async def test_with_no_driver_nothing_is_summarised_logged_or_left_running(
    start, backend, monkeypatch, caplog
):
    summaries = []
    monkeypatch.setattr("gpu_probe.kernels.Kernels.summarise", summaries.append)
    with no_nvml():
        proxy = await start(gpu="auto")
        await eventually(lambda: "nvml" not in [thread.name for thread in threading.enumerate()])
    await eventually(lambda: asked(backend))
    await asyncio.sleep(0.2)
    assert (asked(backend), summaries, await gpu_metrics(proxy)) == (1, [], {})
    assert (await view(proxy))["gpus_problem"] is None
    assert not [each for each in caplog.records if each.levelname in ("WARNING", "ERROR")]


async def test_only_new_errors_are_failing_and_that_clears_after_a_quiet_while(start, nvml):
    nvml.gpus[0].uncorrected = 4
    proxy = await start(gpu="auto", telemetry_timings=quick(quiet_s=0.3))
    await eventually(lambda: track(proxy).means)
    nvml.gpus[0].corrected = 9
    await eventually(lambda: track(proxy).snapshot.readings[0].corrected_errors)
    assert not told(proxy).failing
    nvml.gpus[0].uncorrected = 5
    await eventually(lambda: told(proxy).failing)
    await eventually(lambda: not told(proxy).failing)


async def test_while_nvml_hangs_nothing_is_known_here_or_at_a_gateway(start, backend, nvml):
    throttle(nvml.gpus[0])
    sidecar = await start(gpu="auto", telemetry_timings=quick(stale_after_s=0.3))
    gateway = await start(SimpleNamespace(url=sidecar.headway.url))
    await eventually(lambda: told(gateway).speed_share < 1)
    nvml.hang = True
    await eventually(lambda: nvml.hung and told(sidecar) == told(gateway) == Condition())
    await eventually(lambda: track(gateway).snapshot.problem == "NVML is not answering")
    assert await gpu_metrics(sidecar) == {}
    response = gateway.post()
    (await backend.next_call()).reply()
    assert (await response).status_code == 200
    nvml.hang = False
    await eventually(lambda: told(gateway).speed_share < 1)


@pytest.mark.slow
def test_a_hung_call_does_not_keep_the_process_alive():
    script = """if True:
        import asyncio, sys
        import sidecar.cli
        from tests.support.backend import ScriptedBackend
        from tests.support.proxy import eventually, running_proxy
        assert "pynvml" not in sys.modules

        async def main():
            async with ScriptedBackend() as backend, running_proxy(backend, gpu="auto"):
                await eventually(lambda: getattr(sys.modules.get("pynvml"), "nvmlLib", None))
                from tests.support.nvml import FakeNvml
                await eventually(lambda: FakeNvml(sys.modules["pynvml"].nvmlLib).hung)
        asyncio.run(main())
    """
    environment = os.environ | {"LD_LIBRARY_PATH": str(build().parent), "FAKE_NVML_HANG": "1"}
    root = os.path.commonpath([__file__, sys.modules["sidecar"].__file__])
    assert (
        subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, timeout=60).returncode == 0
    )


async def test_a_sidecar_gives_its_own_backends_gpus_to_a_gateway_with_a_key(start, backend, monkeypatch):
    tenants = [{"name": "gateway", "keys": ["k" * 32]}]
    sidecar = await start(backends=[{"url": backend.url, "gpus": [1]}], gpu="auto", tenants=tenants)
    gateway = await start(backends=[{"url": sidecar.headway.url, "api_key": "k" * 32}], gpu="auto")
    await eventually(lambda: [gpu.index for gpu in track(gateway).snapshot.readings] == [1])
    assert (await sidecar.http.get(GPUS_PATH)).status_code == 401
    assert [gpu["index"] for gpu in (await sidecar.admin("/api/v1/gpus")).json()["gpus"]] == [1]
    assert (await gateway.http.get(GPUS_PATH)).json()["gpus"] == []
    monkeypatch.setattr("sidecar.telemetry.track.is_loopback", lambda host: False)
    keyless = await start(SimpleNamespace(url=sidecar.headway.url), gpu="auto")
    await eventually(lambda: "answers 401" in (track(keyless).snapshot.problem or ""))
    assert not track(keyless).snapshot.readings


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (b"<html>", "garbled"),
        (b" " * 2**17, "too large"),
        ({"version": 1, "age_s": 60, "gpus": [{"index": 0, "lost": True}]}, "stale"),
    ],
    ids=["garbled", "large", "old"],
)
async def test_bad_readings_count_as_unknown_until_good_ones_come(start, backend, answer, why):
    slow = {"version": 1, "age_s": 0, "gpus": [{"index": 0, "throttles": ["hardware"]}]}
    backend.probes[GPUS_PATH] = slow
    proxy = await start(telemetry_timings=quick(stale_after_s=0.3))
    await eventually(lambda: told(proxy).speed_share == 0.5)
    backend.probes[GPUS_PATH] = answer
    await eventually(lambda: told(proxy) == Condition())
    assert why in (await view(proxy))["gpus_problem"]
    backend.probes[GPUS_PATH] = slow
    await eventually(lambda: told(proxy).speed_share == 0.5)


async def test_telemetry_follows_a_reload_and_is_summarised_off_the_loop_when_large(
    start, backend, serve, nvml
):
    throttle(nvml.gpus[0])
    first, other = {"url": backend.url, "name": "a", "gpus": [0]}, await serve()
    proxy = await start(backends=[first], gpu="auto", telemetry_timings=quick(max_backends_on_loop=0))
    await eventually(lambda: told(proxy, "a").speed_share == 0.25)
    backends = [first | {"gpus": [1]}, {"url": other.url, "name": "b", "gpus": [0, 3]}]
    proxy.headway.reconfigure(settings_for(backends=backends, gpu="auto"))
    await eventually(lambda: "b" in proxy.fleet.backends and told(proxy, "b").speed_share == 0.25)
    assert told(proxy, "a").speed_share == 1
    assert track(proxy, "b").snapshot.problem == "there is no reading of GPU 3"
    proxy.headway.reconfigure(settings_for(backends=backends[1:], gpu="auto"))
    await eventually(lambda: list(proxy.headway.monitor.tracks) == ["b"])
    assert {key[1] for key in await gpu_metrics(proxy)} == {"b"}


async def test_a_broken_kernel_leaves_no_old_condition_behind(start, nvml, monkeypatch):
    throttle(nvml.gpus[0])
    proxy = await start(gpu="auto")
    await eventually(lambda: told(proxy).speed_share < 1)
    with monkeypatch.context() as patch:
        patch.setattr("gpu_probe.kernels.Kernels.summarise", lambda *_: 1 / 0)
        await eventually(lambda: told(proxy) == Condition())
    await eventually(lambda: told(proxy).speed_share < 1)


async def test_a_kernel_that_hangs_on_a_gpu_stalls_neither_the_loop_nor_conditions(start, nvml):
    throttle(nvml.gpus[0])
    proxy, released = await start(gpu="auto", telemetry_timings=quick(stale_after_s=0.2)), threading.Event()
    await eventually(lambda: told(proxy).speed_share < 1)
    kernels = proxy.headway.forecaster.kernels
    kernels.gpu_name, kernels.summarise = "hung", lambda _: released.wait(20)
    try:
        await eventually(lambda: told(proxy) == Condition())
    finally:
        released.set()


async def served_through_sidecars(start, serve, is_known):
    """How many of six requests, all running at once, a gateway gives to the engine on each GPU."""
    engines = [await serve(), await serve()]
    sidecars = [
        await start(backends=[{"url": engine.url, "gpus": [index]}], gpu="auto", slots=8)
        for index, engine in enumerate(engines)
    ]
    gateway = await start(*(SimpleNamespace(url=each.headway.url) for each in sidecars), slots=8)
    await eventually(lambda: is_known(gateway) and track(gateway, "backend-2").means)
    for sent in range(1, 7):
        gateway.post()
        await eventually(lambda sent=sent: sum(each.calls.qsize() for each in engines) == sent)
    return [engine.calls.qsize() for engine in engines]


@pytest.mark.parametrize("fault", ["throttled", "lost"])
async def test_a_throttling_or_failing_gpu_gets_less_work(start, serve, nvml, fault):
    if fault == "lost":
        nvml.gpus[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    else:
        throttle(nvml.gpus[0])
    served = await served_through_sidecars(start, serve, lambda gateway: told(gateway) != Condition())
    assert served[0] < served[1]


async def test_utilisation_changes_nothing(start, serve, nvml):
    nvml.gpus[0].utilisation = 100
    nvml.gpus[1].utilisation, nvml.gpus[1].clock_mhz = 0, 300
    nvml.gpus[1].reasons = pynvml.nvmlClocksEventReasonGpuIdle

    def is_known(gateway):
        assert told(gateway) == told(gateway, "backend-2") == Condition()
        return track(gateway).means.get("utilisation_ratio") == 1

    assert await served_through_sidecars(start, serve, is_known) == [3, 3]
