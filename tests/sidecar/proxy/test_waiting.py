import json

import pytest

from policies.job import Job, JobState, Phase
from tests.support.proxy import chat, wire

STREAMED = chat(stream=True)


async def test_callers_see_their_own_place_and_nobody_elses(start, backend):
    proxy = await start(tenants=[{"name": name, "keys": [name]} for name in "ab"])

    async def look_up(request_id, tenant):
        return await proxy.http.get(f"/headway/requests/{request_id}", headers={"x-api-key": tenant})

    first = proxy.post(headers={"x-api-key": "a", "X-Request-Id": "runs"})
    call = await backend.next_call()
    await proxy.enqueue(chat("900"), headers={"x-api-key": "a", "X-Request-Id": "same"})
    await proxy.enqueue(chat("9"), headers={"x-api-key": "b", "X-Request-Id": "same"})

    theirs, ours = (await look_up("same", "b")).json(), (await look_up("same", "a")).json()
    assert [(each["state"], each["position"]) for each in (theirs, ours)] == [("waiting", 1), ("waiting", 2)]
    assert 0 < theirs["eta_ms"] < ours["eta_ms"]
    assert (await look_up("runs", "a")).json()["state"] == "running"
    assert (await look_up("runs", "b")).status_code == 404
    call.reply()
    await first
    assert (await look_up("runs", "a")).status_code == 404


@pytest.mark.parametrize(("value", "status"), [("50", 503), ("soon", 400), ("-1", 400), ("nan", 400)])
async def test_a_deadline_ends_the_wait(proxy, backend, value, status):
    proxy.post()
    await backend.next_call()
    response = await proxy.post(headers={"X-Headway-Deadline-Ms": value})
    assert (response.status_code, "deadline" in response.text.lower()) == (status, True)


@pytest.fixture
async def pinged(start, backend):
    """A stream that has been pinged, and whose turn has come."""
    proxy = await start(queue={"ping_interval_s": 0.02})
    proxy.post()
    running = await backend.next_call()
    reader, _ = await proxy.connect(wire(STREAMED).replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert (await reader.readuntil(b": waiting\n\n")).startswith(
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream"
    )
    running.reply()
    return reader, await backend.next_call()


async def test_pings_give_way_to_the_answer(pinged):
    reader, call = pinged
    call.start()
    call.send(b"data: [DONE]\n\n")
    call.end()
    assert (await reader.read()).replace(b": waiting\n\n", b"") == b"data: [DONE]\n\n"


async def test_a_refusal_after_a_ping_is_an_error_frame(pinged):
    reader, call = pinged
    call.reply({"error": "no such model"}, 404)
    error = json.loads((await reader.read()).partition(b"data: ")[2])["error"]
    assert "404" in error["message"]
    assert "no such model" in error["message"]


@pytest.mark.parametrize(("path", "body"), [("/api/chat", STREAMED), ("/v1/chat/completions", chat())])
async def test_ndjson_and_unstreamed_requests_are_never_pinged(start, backend, path, body):
    proxy = await start(queue={"ping_interval_s": 0.01}, classes={"standard": {"max_wait_s": 0.1}})
    proxy.post()
    await backend.next_call()
    assert (await proxy.post(body, path)).status_code == 503


async def test_a_request_is_still_found_when_its_namesake_has_ended(proxy, backend):
    proxy.post(headers={"X-Request-Id": "same"})
    await backend.next_call()
    await proxy.post(headers={"X-Request-Id": "same", "X-Headway-Deadline-Ms": "20"})
    assert (await proxy.http.get("/headway/requests/same")).json()["state"] == "running"


async def test_a_request_that_was_refused_but_has_not_settled_has_no_place(proxy):
    tracker = proxy.headway.tracker
    tracker.add("owner", Job(id="late", arrival_s=0, state=JobState(phase=Phase.DONE)), cancel=lambda: False)
    assert tracker.look_up("owner", "late") is None
