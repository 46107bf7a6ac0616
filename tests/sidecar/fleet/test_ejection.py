import asyncio

import pytest

from policies.job import Job, JobState, Progress
from sidecar.fleet.outlier_detection import OutlierDetector
from sidecar.fleet.timings import FleetTimings
from tests.support.proxy import chat, eventually

ONE_TRY = {"retries": {"max_retries": 0}, "routing": "round-robin"}


async def fine(call):
    call.reply()


async def errs(call):
    call.reply(status=500)


async def breaks(call):
    call.start()
    call.send(b'data: {"choices":[{"delta":{"content":"x"}}]}\n\n')
    call.die()


@pytest.mark.parametrize("fault", [errs, breaks])
async def test_a_backend_that_fails_traffic_rests_ever_longer_and_traffic_clears_it(start, serve, fault):
    bad, good = await serve(), await serve()
    bad.handler, good.handler = fault, fine
    timings = FleetTimings(first_ejection_s=0.4, unhealthy_probe_s=0.02)
    proxy = await start(bad, good, fleet_timings=timings, **ONE_TRY)
    suspect = proxy.fleet.backends["backend-1"]

    async def until_ejected():
        for _ in range(8):
            await proxy.post()
            if suspect.problem:
                break
        return suspect.problem

    assert await until_ejected() == "failed 3 requests in a row, and is ejected for 0.4 s"
    assert {(await proxy.post()).headers["x-headway-backend"] for _ in range(2)} == {"backend-2"}
    await eventually(lambda: not suspect.problem)
    assert await until_ejected() == "failed again after its rest, and is ejected for 0.8 s"

    bad.handler = fine
    await good.stop()
    await proxy.post()
    await eventually(lambda: not suspect.problem, timeout_s=0.5)  # nobody is left to stand in for it
    assert (await proxy.post()).status_code == 200


async def errs_in_stream(call):
    call.start()
    call.send(b'data: {"error":{"code":400}}\n\n')
    call.end()


@pytest.mark.parametrize("fault", [errs, errs_in_stream])
async def test_a_clients_bad_requests_eject_nobody(start, serve, fault):
    async def handle(call):
        await (fault if "bad" in call.json else fine)(call)

    backends = [await serve() for _ in range(2)]
    for each in backends:
        each.handler = handle
    proxy = await start(*backends, slots=8)
    await asyncio.gather(*(proxy.post(chat(bad=True, stream=True)) for _ in range(30)))
    await proxy.post()
    await proxy.fleet.check_now(list(proxy.fleet.backends.values()))
    assert [each.problem for each in proxy.fleet.backends.values()] == [None] * 2


@pytest.mark.parametrize("fault", [errs, errs_in_stream])
async def test_errors_count_against_a_backend_once_another_answers_the_same_requests(start, serve, fault):
    bad, good = await serve(), await serve()
    bad.handler, good.handler = fault, fine
    proxy = await start(bad, good)
    assert [(await proxy.post()).json() for _ in range(8)] == [{}] * 8
    assert "failed 3 requests in a row" in proxy.fleet.backends["backend-1"].problem


async def test_a_backend_of_another_model_is_no_stand_in(start, serve):
    bad, other = await serve(), await serve()
    bad.handler = errs
    for backend, model in ((bad, "m"), (other, "x")):
        backend.probes["/v1/models"] = {"data": [{"id": model}]}
    proxy = await start(bad, other, **ONE_TRY)
    assert [(await proxy.post()).status_code for _ in range(4)] == [500] * 4
    assert proxy.fleet.backends["backend-1"].problem is None


async def test_a_silent_backend_is_ejected_until_it_shows_that_it_was_only_slow(start, serve):
    timings = FleetTimings(min_silence_s=0.1, healthy_probe_s=0.05)
    proxy = await start(slow := await serve(), await serve(), fleet_timings=timings, **ONE_TRY)
    suspect = proxy.fleet.backends["backend-1"]
    pending, call = proxy.post(chat(stream=True)), await slow.next_call()
    assert "produced nothing" in await eventually(lambda: suspect.problem)
    assert not proxy.scheduler.backend("backend-1").capacity.healthy
    call.reply()
    await pending
    await eventually(lambda: proxy.scheduler.backend("backend-1").capacity.healthy, timeout_s=1)


def held(since_s=0.0, **fields):
    return Job(
        id="j", arrival_s=since_s, tenant="", state=JobState(started_s=since_s), **{"streams": True} | fields
    )


def charged_at_s(judge, jobs_at, from_s=0, loading=False):
    for now_s in range(from_s + 5, from_s + 1000, 5):
        judge.look(jobs_at(now_s), now_s, loading=loading)
        if judge.reason_to_eject():
            return now_s - from_s
    return None


@pytest.mark.parametrize(
    ("fields", "loading", "patience_s"),
    [
        ({}, False, 30),
        ({}, True, 120),
        ({"streams": False, "size_s": 40.0}, False, 400),
        ({"progress": Progress(unkept_since_s=0.0), "size_s": 40.0}, False, 400),
    ],
)
def test_a_cold_load_and_a_long_unstreamed_answer_get_more_patience(fields, loading, patience_s):
    job = held(**fields)
    assert (
        patience_s
        <= charged_at_s(OutlierDetector(FleetTimings()), lambda _: [job], loading=loading)
        <= patience_s + 5
    )


def test_silence_adds_up_though_each_client_gives_up_early():
    assert charged_at_s(OutlierDetector(FleetTimings()), lambda now_s: [held(now_s - 4)]) == 40


def test_one_silent_request_costs_one_rest_and_a_slow_backend_earns_patience():
    judge, job = OutlierDetector(FleetTimings()), held()
    judge.eject(now_s := charged_at_s(judge, lambda _: [job]))
    judge.answered(now_s)
    assert judge.ejection is None
    assert charged_at_s(judge, lambda _: [job], now_s) is None
    later = held(2000)
    assert charged_at_s(judge, lambda _: [later], 2000) >= 300
