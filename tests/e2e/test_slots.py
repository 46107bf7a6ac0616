"""With no flag, Headway finds how many requests a real server runs at once."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.servers import Headway, LlamaServer, Ollama
from tests.e2e import calls
from tests.e2e.calls import ESSAY, Ask
from tests.e2e.waiting import eventually


def send_burst(headway, requests, max_tokens):
    asks = [Ask(headway.url, stream=True, prompt=ESSAY, max_tokens=max_tokens) for _ in range(requests)]
    with ThreadPoolExecutor(requests) as pool:
        list(pool.map(lambda ask: list(calls.ollama_chat(ask)), asks))


@pytest.mark.parametrize("slots", [1, 4])
def test_ollamas_slots_are_found_under_load(real_servers, slots):
    with Ollama(slots=slots) as backend, Headway(backend.url) as headway:
        for _ in range(5):  # one burst is enough, unless the machine is so busy that a probe times out
            send_burst(headway, requests=12, max_tokens=20)
            (found,) = headway.metric("headway_backend_slots")
            if found >= slots:
                break
        assert found == slots
        headway.stop()
        headway.start()
        eventually(lambda: headway.metric("headway_backend_slots") == [slots])


def test_llama_servers_slots_are_read_from_it(real_servers):
    with LlamaServer(slots=3) as backend, Headway(backend.url) as headway:
        list(calls.openai_chat(Ask(headway.url)))
        assert headway.metric("headway_backend_slots") == [3]


def test_resident_models_do_not_wait_for_each_other(ollama_pair):
    backend, headway = ollama_pair
    backend.load("smol")
    backend.load("smol-b")
    essay = Ask(headway.url, stream=True, model="smol", prompt=ESSAY, max_tokens=2000)
    question = Ask(headway.url, model="smol-b")

    def running_ids():
        with calls.http_client(Ask(headway.admin_url)) as admin:
            return [entry["id"] for entry in admin.get("/api/v1/queue").json()["running"]]

    with contextlib.closing(calls.ollama_chat(essay)) as stream:
        next(stream)
        (answer,) = calls.ollama_chat(question)
        assert answer["done"]
        assert essay.request_id in running_ids()
    eventually(lambda: not running_ids())
