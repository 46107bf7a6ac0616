"""llama-cpp-python's server ends a stream when another request wants its lock, even for /v1/models."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.fleet.timings import FleetTimings
from testbed.servers import Headway, LlamaCppPython
from tests.e2e import calls
from tests.e2e.calls import ESSAY, Ask
from tests.e2e.waiting import eventually
from tests.support.proxy import chat, running_proxy

BACKENDS = "/api/v1/backends"
EAGER = FleetTimings(healthy_probe_s=0.02, probe_lead_s=60)


@pytest.fixture(scope="module")
def server(real_servers):
    with LlamaCppPython() as running:
        yield running


def is_whole(events):
    return any(choice.get("finish_reason") for event in events for choice in event["choices"])


def endless(server):
    """A stream straight from the server, which ends only if it is interrupted."""
    body = {"prompt": ESSAY, "stream": True, "max_tokens": 4000, "min_tokens": 4000}
    client = calls.http_client(Ask(server.url))
    with client as http, http.stream("POST", "/v1/completions", json=body) as response:
        yield from filter(None, response.iter_lines())


@pytest.mark.parametrize("kind", ["auto", "openai"])
async def test_health_checks_cut_no_stream(server, kind):
    async with running_proxy(backends=[{"url": server.url, "kind": kind}], fleet_timings=EAGER) as proxy:
        response = await proxy.post(chat(ESSAY, stream=True, max_tokens=12, min_tokens=12), timeout=120)
    assert '"finish_reason": "length"' in response.text


def test_starting_cuts_no_stream_of_another_client(server):
    with contextlib.closing(endless(server)) as stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        started = pool.submit(first_backend_of_a_new_headway, server)
        while not started.done():
            assert "[DONE]" not in next(stream)
    found = started.result()
    assert (found["kind"], found["slots"], found["healthy"]) == ("llama-cpp-python", 1, True)


def first_backend_of_a_new_headway(server):
    with Headway(server.url) as headway, calls.http_client(Ask(headway.admin_url)) as admin:
        return eventually(lambda: [each for each in admin.get(BACKENDS).json()["backends"] if each["kind"]])[
            0
        ]


def test_streams_that_would_cut_each_other_take_turns(server):
    with Headway(server.url) as headway, ThreadPoolExecutor(3) as pool:
        asks = [Ask(headway.url, stream=True, prompt=ESSAY, max_tokens=6) for _ in range(3)]
        assert all(pool.map(lambda ask: is_whole(list(calls.openai_chat(ask))), asks))
