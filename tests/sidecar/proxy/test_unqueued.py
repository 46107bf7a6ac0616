import asyncio
import json

import pytest

from sidecar.fleet.timings import FleetTimings
from tests.support.backend import NDJSON


def listing(*names):
    return {"models": [{"name": name} for name in names]}


def answering(backend, body=None, status=200, headers=""):
    """Returns the calls that it gets."""
    calls = []

    async def handle(call):
        calls.append(call)
        call.reply(b"" if call.method == "HEAD" else body, status, headers)

    backend.handler = handle
    return calls


@pytest.fixture
def timings():
    return FleetTimings()


@pytest.fixture
async def mixed(start, serve, timings):
    """A vLLM, and Ollamas that have `a` and `both`, and `b` and `both`."""
    backends = await serve("vllm"), await serve("ollama"), await serve("ollama")
    for ollama, own in zip(backends[1:], "ab", strict=True):
        ollama.probes["/api/tags"] = listing(own, "both")
    return await start(*backends, fleet_timings=timings), *backends


@pytest.mark.parametrize("path", ["/api/tags", "/api/ps"])
async def test_ollamas_lists_are_merged_with_the_clients_headers(mixed, path):
    proxy, vllm, a, b = mixed
    calls = answering(a, listing("a", "both"), headers="Access-Control-Allow-Origin: http://ui\r\n")
    answering(b, listing("both", "b"))
    response = await proxy.http.get(path, headers={"Origin": "http://ui", "Authorization": "Bearer k"})
    assert response.json() == listing("a", "both", "b")
    assert response.headers["access-control-allow-origin"] == "http://ui"
    assert [calls[0].header(name) for name in ("origin", "authorization", "accept-encoding")] == [
        "http://ui",
        "Bearer k",
        None,
    ]
    assert vllm.calls.empty()


@pytest.mark.parametrize("timings", [FleetTimings(other_listings_s=0.05)])
async def test_a_dead_or_slow_backend_is_left_out_of_a_list(mixed):
    proxy, slow, dead, well = mixed
    await dead.stop()
    answering(well, models := {"object": "list", "data": [{"id": "b"}]})
    assert (await proxy.http.get("/v1/models")).json() == models
    await asyncio.wait_for((await slow.next_call()).hung_up.wait(), 5)


@pytest.mark.parametrize("timings", [FleetTimings(first_listing_s=0.3)])
async def test_with_no_list_the_client_gets_a_backends_own_refusal_or_a_timeout(mixed):
    proxy, _, a, _ = mixed
    assert (await proxy.http.get("/v1/models")).status_code == 504
    answering(a, {"error": "no key"}, 401)
    response = await proxy.http.get("/v1/models")
    assert (response.status_code, response.json()) == (401, {"error": "no key"})


@pytest.mark.parametrize(
    ("method", "path", "body", "reached"),
    [
        ("POST", "/api/show", {"model": "b"}, [0, 0, 1]),
        ("POST", "/api/show", {"name": "B:latest"}, [0, 0, 1]),
        ("POST", "/api/show", {"model": ["odd"]}, [0, 1, 0]),
        ("POST", "/tokenize", {"model": "m"}, [1, 0, 0]),
        ("GET", "/v1/models/b", None, [0, 0, 1]),
        ("GET", "/props?model=b", None, [0, 0, 1]),
        ("GET", "/api/version", None, [0, 1, 0]),
        ("DELETE", "/api/delete", {"model": "b"}, [0, 0, 1]),
        ("DELETE", "/api/delete", {"model": "both"}, [0, 1, 1]),
        ("POST", "/api/copy", {"source": "both", "destination": "c"}, [0, 1, 1]),
        ("POST", "/api/create", {"model": "c", "from": "b"}, [0, 0, 1]),
        ("POST", "/api/pull", {"model": "new", "stream": False}, [0, 1, 1]),
    ],
)
async def test_a_call_goes_to_those_that_can_answer_it(mixed, method, path, body, reached):
    proxy, *backends = mixed
    calls = [answering(each, {"status": "success"}) for each in backends]
    assert (await proxy.http.request(method, path, json=body)).json() == {"status": "success"}
    assert [len(each) for each in calls] == reached
    assert all(call.json == body for each in calls for call in each if body)
    assert proxy.headway.budget.held_bytes == 0


async def test_a_path_that_looks_like_a_bad_host_is_the_backends_to_refuse(mixed):
    proxy, vllm, *_ = mixed
    answering(vllm, status=404)
    response = await proxy.raw(b"GET //[odd HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    assert response.startswith(b"HTTP/1.1 404")


async def test_a_call_moves_on_from_a_backend_that_has_just_died(mixed):
    proxy, _, a, b = mixed
    await a.stop()
    calls = answering(b)
    assert (await proxy.http.post("/api/show", json={"model": "both"})).status_code == 200
    assert calls[0].json == {"model": "both"}


@pytest.mark.parametrize(
    ("other", "ending"),
    [
        ({"status": "success"}, {"status": "success"}),
        (
            {"error": "disk full"},
            {"error": "headway: done on backend-2, but backend-3 answered 200 (disk full)"},
        ),
    ],
)
async def test_a_pull_shows_progress_and_succeeds_only_if_all_do(mixed, other, ending):
    proxy, _, *ollamas = mixed
    pending = proxy.post({"model": "new"}, "/api/pull")
    for ollama, last in zip(ollamas, ({"status": "success"}, other), strict=True):
        call = await ollama.next_call()
        call.start(NDJSON)
        for byte in b'{"status":"pulling"}\n' + json.dumps(last).encode() + b"\n":
            call.send(bytes([byte]))
        call.end()
    assert [json.loads(line) for line in (await pending).text.splitlines()] == [{"status": "pulling"}, ending]


async def test_a_create_follows_its_blobs_though_the_first_choice_changes(mixed):
    proxy, _, a, b = mixed
    calls, others = answering(a), answering(b)
    await proxy.http.head("/api/blobs/sha256:1")
    await proxy.admin("/api/v1/backends/backend-2/drain", "POST")
    await proxy.http.post("/api/blobs/sha256:1", content=b"weights")
    await proxy.http.post("/api/blobs/sha256:2", content=b"more")
    await proxy.http.post("/api/create", json={"model": "c", "files": {"x": "sha256:1", "y": "sha256:2"}})
    assert (len(calls), others) == (4, [])


@pytest.mark.parametrize(("method", "tail"), [("GET", ""), ("DELETE", ""), ("POST", "/cancel")])
@pytest.mark.parametrize("known", [True, False])
async def test_a_stored_response_is_reached_where_it_lives(start, serve, method, tail, known):
    other, holder = await serve(), await serve()
    proxy = await start(other, holder)
    elsewhere, calls = answering(other, status=404), answering(holder)
    if known:
        proxy.fleet.affinity.remember("responses/resp_1", "backend-2")
    assert (await proxy.http.request(method, f"/v1/responses/resp_1{tail}")).status_code == 200
    assert (calls[-1].method, calls[-1].target) == (method, f"/v1/responses/resp_1{tail}")
    assert {call.method for call in elsewhere} <= (set() if known else {"GET"})
