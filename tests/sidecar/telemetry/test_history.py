import pytest

from gpu_probe.readings import Reading, Throttle
from gpu_probe.windows import summarise
from policies.endpoints.capacity import Condition, Load
from sidecar.telemetry.history import WINDOW_SAMPLES, History, Sample, condition


def conditions(history, interval_s=1.0, **samples):
    summary = summarise(history.add(samples))
    return {name: condition(summary, row, interval_s, failing=False) for row, name in enumerate(samples)}


def at_clock(*clocks_mhz):
    gpus = [
        Reading(index=index, throttles=(Throttle.THERMAL,), clock_mhz=clock_mhz, max_clock_mhz=2000)
        for index, clock_mhz in enumerate(clocks_mhz)
    ]
    return Sample.of(gpus, None)


def test_a_filling_cache_shows_in_its_slope_after_the_ring_wraps():
    history = History()
    for step in range(25):
        found = conditions(history, 0.5, a=Sample.of([], Load(4, step % 2, step / 50)))["a"]
    assert (found.kv_slope_per_s, found.waiting, found.kv_used) == pytest.approx((0.04, 0.5, 0.462))


def test_the_slowest_gpu_counts_and_a_blip_counts_little():
    history = History()
    for _ in range(WINDOW_SAMPLES):
        conditions(history, slow=at_clock(2000, 1000), blip=at_clock(2000))
    found = conditions(history, slow=at_clock(2000, 1000), blip=at_clock(1000))
    assert (found["slow"].speed_share, found["blip"].speed_share) == pytest.approx((0.5, 0.95))


def test_a_signal_that_stops_is_unknown_at_once():
    history = History()
    conditions(history, a=at_clock(500)._replace(waiting=9, kv_used=1))
    assert conditions(history, a=Sample.of([], None)) == {"a": Condition()}


def test_each_backend_keeps_its_own_past_as_others_come_and_go():
    history = History()
    conditions(history, a=at_clock(500), b=at_clock(1000))
    conditions(history, b=at_clock(1000), c=at_clock(2000))
    found = conditions(history, a=at_clock(2000), c=at_clock(2000), b=at_clock(250))
    assert [each.speed_share for each in found.values()] == pytest.approx([1, 1, 0.375])
