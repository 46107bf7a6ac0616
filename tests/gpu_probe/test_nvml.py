import dataclasses

import pynvml
import pytest

from gpu_probe.nvml import Probe
from gpu_probe.readings import Reading, Throttle
from tests.support.nvml import fake_nvml, no_nvml

HEALTHY = Reading(
    index=0,
    name="Stand-in",
    utilisation_ratio=0.4,
    memory_used_bytes=72 << 30,
    memory_total_bytes=80 << 30,
    power_w=312.5,
    power_limit_w=700,
    temperature_c=61,
    clock_mhz=2000,
    max_clock_mhz=2000,
    throttles=(),
    corrected_errors=0,
    uncorrected_errors=0,
)


class Clock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


@pytest.fixture
def nvml():
    with fake_nvml() as fake:
        yield fake


def test_it_reads_every_field_of_every_gpu(nvml):
    nvml.gpus[1].corrected, nvml.gpus[1].uncorrected = 2**40, 3
    probe = Probe()
    second = dataclasses.replace(HEALTHY, index=1, corrected_errors=2**40, uncorrected_errors=3)
    assert probe.read() == probe.read() == [HEALTHY, second]
    assert (probe.problem, nvml.inits) == (None, 1)
    probe.close()
    assert nvml.users == 0


def test_under_mig_memory_is_that_of_the_instances(nvml):
    nvml.gpus[0].mig = True
    assert Probe().read()[0] == dataclasses.replace(
        HEALTHY, mig=True, utilisation_ratio=None, memory_used_bytes=18 << 30, memory_total_bytes=20 << 30
    )


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
def test_a_gpu_that_supports_nothing_is_listed_and_is_no_problem(nvml, error):
    nvml.gpus[0].field_error = error
    probe = Probe()
    assert probe.read()[0] == Reading(index=0, name="Stand-in")
    assert probe.problem is None


@pytest.mark.parametrize(
    ("reasons", "clock_mhz", "throttles", "share"),
    [
        (pynvml.nvmlClocksEventReasonGpuIdle, 300, (), 1),
        (pynvml.nvmlClocksEventReasonApplicationsClocksSetting, 1000, (), 1),
        (pynvml.nvmlClocksEventReasonSwPowerCap, 2000, (Throttle.POWER_CAP,), 1),
        (pynvml.nvmlClocksEventReasonSwPowerCap, 1200, (Throttle.POWER_CAP,), 1),
        (
            pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonSwThermalSlowdown,
            1000,
            (Throttle.POWER_CAP, Throttle.THERMAL),
            0.5,
        ),
        (pynvml.nvmlClocksEventReasonSwThermalSlowdown, 1000, (Throttle.THERMAL,), 0.5),
        (pynvml.nvmlClocksEventReasonHwThermalSlowdown, 500, (Throttle.THERMAL,), 0.25),
        (pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown, 500, (Throttle.POWER_BRAKE,), 0.25),
        (pynvml.nvmlClocksEventReasonHwSlowdown, 500, (Throttle.HARDWARE,), 0.25),
    ],
)
def test_only_a_forced_fall_in_clocks_costs_speed(nvml, reasons, clock_mhz, throttles, share):
    nvml.gpus[0].reasons, nvml.gpus[0].clock_mhz = reasons, clock_mhz
    reading = Probe().read()[0]
    assert (reading.throttles, reading.speed_share) == (throttles, share)


def test_an_older_driver_gives_its_reasons_under_their_older_name():
    with fake_nvml("-DOLD_DRIVER") as nvml:
        nvml.gpus[0].reasons = pynvml.nvmlClocksEventReasonSwThermalSlowdown
        assert Probe().read()[0].throttles == (Throttle.THERMAL,)


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_GPU_IS_LOST, 12345])
def test_any_one_call_may_fail_and_the_next_reading_is_whole(nvml, error):
    nvml.gpus[1].mig = True
    first = Probe()
    whole, calls = first.read(), nvml.calls
    first.close()
    assert calls > 30
    for call in range(1, calls + 1):
        nvml.calls, nvml.failing_call, nvml.failing_call_error = 0, call, error
        probe = Probe(clock := Clock())
        for reading in probe.read():
            assert not reading.lost or error == pynvml.NVML_ERROR_GPU_IS_LOST
            assert reading.power_w in (None, HEALTHY.power_w)
        clock.now_s += 1
        assert (probe.read(), probe.problem) == (whole, None)
        probe.close()
        assert nvml.users == 0


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED])
def test_a_lost_gpu_stays_lost_until_it_answers(nvml, error):
    probe = Probe(clock := Clock())
    whole = probe.read()
    nvml.gpus[1].error = error
    assert probe.read() == [HEALTHY, Reading(index=1, name="Stand-in", lost=True)]
    assert probe.problem == "GPU 1 is lost"
    nvml.count, clock.now_s = 1, 100
    assert probe.read()[1].lost
    nvml.count, nvml.gpus[1].error = 2, 0
    assert probe.read() == whole


@pytest.mark.parametrize("where", ["library", "devices"])
def test_when_nothing_answers_it_starts_nvml_again_ever_less_often(nvml, where):
    def fail(error):
        if where == "library":
            nvml.error = error
        else:
            nvml.gpus[0].error = nvml.gpus[1].error = error

    probe = Probe(clock := Clock())
    whole = probe.read()
    fail(pynvml.NVML_ERROR_UNKNOWN)
    for clock.now_s in range(300):
        assert probe.read() == []
        assert "Unknown Error" in probe.problem
    assert 8 <= nvml.inits <= 12
    fail(0)
    clock.now_s += 60
    assert (probe.read(), probe.problem, nvml.users) == (whole, None, 1)


def test_a_missing_library_is_looked_for_once():
    with no_nvml() as attempts:
        probe = Probe(clock := Clock())
        for clock.now_s in (0, 1000):
            assert probe.read() == []
    assert (probe.installed, probe.problem, len(attempts)) == (False, "no NVIDIA driver is installed", 1)
