import asyncio
import contextlib
import functools
import json

import pytest
from pydantic import SecretStr, TypeAdapter

from sidecar.admin.benefit import BenefitView
from sidecar.admin.live import MAX_VIEWERS, LiveTimings
from sidecar.admin.views import History, Snapshot
from tests.support.proxy import chat, eventually

SHAPES = {
    "history": TypeAdapter(History),
    "snapshot": TypeAdapter(Snapshot),
    "benefit": TypeAdapter(BenefitView),
}
USAGE = {"usage": {"prompt_tokens": 3, "completion_tokens": 7}}


@pytest.fixture
def start(start):
    return functools.partial(start, live_timings=LiveTimings(snapshot_s=0.02, min_snapshot_s=0.01))


class Viewer:
    """Checks every event against its declared shape."""

    def __init__(self, response):
        self.response, self.events = response, []
        self.reading = asyncio.create_task(self._read())

    async def _read(self):
        async for line in self.response.aiter_lines():
            if line.startswith("event: "):
                name = line[7:]
            elif line:
                SHAPES[name].validate_json(line[6:])
                self.events.append((name, json.loads(line[6:])))

    def all(self, name):
        return [data for each, data in self.events if each == name]

    async def sees(self, condition=lambda _: True):
        def found():
            return (self.reading.done() and self.reading.result()) or next(
                filter(condition, self.all("snapshot")), None
            )

        return await eventually(found)


@contextlib.asynccontextmanager
async def watching(proxy, **options):
    async with proxy.http.stream("GET", proxy.headway.admin_url + "/api/v1/live", **options) as response:
        assert response.headers["content-type"] == "text/event-stream"
        viewer = Viewer(response)
        try:
            yield viewer
        finally:
            viewer.reading.cancel()


async def test_a_request_is_seen_waiting_running_and_done_once(proxy, backend):
    proxy.post(chat("50 secret"), headers={"X-Request-Id": "first"})
    call = await backend.next_call()
    await proxy.enqueue(chat("9 secret"), headers={"X-Request-Id": "second", "X-Headway-Tenant": "<b>"})
    async with watching(proxy) as viewer:
        snapshot = await viewer.sees()
        (row,) = snapshot["waiting"]
        assert (row["id"], row["tenant"], row["position"], row["predicted_tokens"]) == ("second", "<b>", 1, 9)
        assert {each["name"]: each["waiting"] for each in snapshot["tenants"]} == {
            "python-httpx@127.0.0.1": 0,
            "<b>": 1,
        }
        call.reply(USAGE)
        snapshot = await viewer.sees(lambda each: [one["key"] for one in each["running"]] == [row["key"]])
        assert [(each["key"], each["slot"]) for each in snapshot["open_spans"]] == [(row["key"], 0)]
        (await backend.next_call()).reply(USAGE)
        await viewer.sees(lambda each: each["counts"]["completed"] == 2)
        await eventually(lambda: viewer.all("benefit"))
        assert [one["id"] for each in viewer.all("snapshot") for one in each["finished"]] == [
            "first",
            "second",
        ]
        async with watching(proxy) as late:
            assert (await late.sees())["finished"] == []
            name, history = late.events[0]
    assert (name, len(history["spans"]), len(history["finished"])) == ("history", 2, 2)
    assert [(each["predicted_tokens"], each["output_tokens"]) for each in history["forecasts"]] == [
        (50, 7),
        (9, 7),
    ]
    assert sum(each["completed"] for each in history["buckets"]) == 2
    assert "secret" not in json.dumps(viewer.events + late.events)


async def test_invented_tenants_share_one_row(proxy, backend):
    async def answer(call):
        call.reply(USAGE)

    backend.handler = answer
    for number in range(80):
        await proxy.post(chat(model="m" * 1000), headers={"X-Headway-Tenant": f"t{number}"})
    await proxy.record(79)
    snapshot = await proxy.headway.dashboard.snapshots.take()
    assert [each["is_other"] for each in snapshot["tenants"]] == [False] * 20 + [True]
    assert sum(each["completed"] for each in snapshot["tenants"]) == 80
    assert max(len(each["model"]) for each in snapshot["finished"]) <= 200


async def test_a_wide_batch_has_a_bounded_timeline(start, backend):
    proxy = await start(slots=40)
    for _ in range(40):
        proxy.post()
    await eventually(lambda: backend.calls.qsize() == 40)
    snapshot = await proxy.headway.dashboard.snapshots.take()
    assert sorted(each["slot"] for each in snapshot["open_spans"]) == list(range(32))


async def test_a_model_load_lasts_until_the_model_is_seen(start, serve):
    ollama = await serve("ollama")
    ollama.probes["/api/tags"] = {"models": [{"name": "m:latest"}]}
    proxy = await start(ollama)
    timeline = proxy.headway.dashboard.journal.timeline
    proxy.post()
    await eventually(lambda: [each["kind"] for each in timeline.open_spans()] == ["run", "load"])
    ollama.probes["/api/ps"] = {"models": [{"name": "m:latest"}]}
    await eventually(lambda: [each["kind"] for each in timeline.ended.items] == ["load"])


async def test_nothing_is_built_once_nobody_watches(proxy, monkeypatch):
    dashboard = proxy.headway.dashboard
    async with watching(proxy) as viewer:
        await viewer.sees()
    await eventually(lambda: not dashboard.broadcast.viewers)
    taken = []
    monkeypatch.setattr(dashboard.snapshots, "take", lambda: taken.append(1))
    await asyncio.sleep(0.1)
    assert not taken


async def test_a_stream_ends_when_the_token_changes(start):
    proxy = await start(admin_token="old")
    assert (await proxy.admin("/api/v1/live")).status_code == 401
    async with watching(proxy, headers={"Authorization": "Bearer old"}) as viewer:
        await viewer.sees()
        proxy.headway.reconfigure(proxy.headway.settings.model_copy(update={"admin_token": SecretStr("new")}))
        await asyncio.wait_for(viewer.reading, 5)


async def test_streams_are_limited_and_end_cleanly_at_shutdown(proxy, caplog):
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(MAX_VIEWERS):
            viewer = await stack.enter_async_context(watching(proxy))
        await viewer.sees()
        assert (await proxy.admin("/api/v1/live")).status_code == 503
        await proxy.headway.__aexit__()
        await viewer.reading  # it raises if the response was cut
    assert "graceful shutdown exceeded" not in caplog.text


async def test_a_reader_that_stalls_is_dropped_and_another_is_not(proxy, monkeypatch):
    dashboard = proxy.headway.dashboard
    take = dashboard.snapshots.take

    async def take_large():
        return await take() | {"instance": "x" * 300_000}

    monkeypatch.setattr(dashboard.snapshots, "take", take_large)
    async with proxy.http.stream("GET", proxy.headway.admin_url + "/api/v1/live"), watching(proxy) as viewer:
        await eventually(lambda: len(dashboard.broadcast.viewers) == 1)
        seen = len(viewer.events)
        await eventually(lambda: len(viewer.events) > seen + 2)
