"""A real llama-server as a router, asleep, and with less context than its neighbour."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from sidecar.config import Settings
from sidecar.tools.doctor import examine
from testbed.pausing import ESSAY
from testbed.servers import LLAMA_SERVER, MODELS_DIR, Headway, LlamaServer, Server
from tests.e2e.waiting import eventually

_PRESETS = """
[two]
model = {weights}
alias = pair
parallel = 2
ctx-size = 2048
[Org/One:Q8]
model = {weights}
parallel = 1
ctx-size = 2048
"""
_CHAT = "/v1/chat/completions"


class Router(Server):
    def _command(self):
        presets = self.folder / "presets.ini"
        presets.write_text(_PRESETS.format(weights=MODELS_DIR / "smol.gguf"))
        flags = f"--host 127.0.0.1 --port {self.port} --threads 1 --models-max 1"
        return [str(LLAMA_SERVER), "--models-preset", str(presets), *flags.split()]

    def _environment(self):
        return {"LLAMA_CACHE": str(self.folder), "HF_HOME": str(self.folder)}

    def _ready_url(self):
        return f"{self.url}/health"


def get(url):
    return httpx.get(url, trust_env=False).json()


def ask(headway, model="smol", text="Hi", max_tokens=1):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    return httpx.post(headway.url + _CHAT, json=body, timeout=120, trust_env=False).raise_for_status()


def doctor(server):
    settings = Settings(backends=[{"url": server.url}], listen="127.0.0.1:0", admin_listen="127.0.0.1:0")
    return {finding.subject: finding.found for finding in asyncio.run(examine(settings))}


def loaded(router):
    models = get(f"{router.url}/v1/models")["data"]
    return [each["id"] for each in models if each["status"]["value"] != "unloaded"]


@pytest.fixture
def router(real_servers):
    with Router() as server:
        yield server


def test_a_routers_models_take_turns_on_their_own_slots_and_no_probe_loads_one(router):
    with Headway(router.url) as headway, ThreadPoolExecutor(8) as pool:
        (backend,) = get(f"{headway.admin_url}/api/v1/backends")["backends"]
        assert (backend["models"], backend["slots"]) == (["Org/One:Q8", "pair", "two"], 2)
        assert "backend-1 pausing" not in doctor(router)
        assert loaded(router) == []

        answers = [pool.submit(ask, headway, name, "Count to 99.", 12) for name in ["pair", "Org/One:Q8"] * 4]
        seen = set()
        while not all(each.done() for each in answers):
            running = get(f"{headway.admin_url}/api/v1/queue")["running"]
            seen.add(tuple(sorted(each["model"] for each in running)))
            time.sleep(0.02)
        assert all(each.result().json()["choices"] for each in answers)
        assert seen - {(), ("pair",)} == {("pair", "pair"), ("Org/One:Q8",)}
        assert doctor(router)["backend-1 pausing"].startswith(f"{loaded(router)[0]} can be paused")


def test_a_routers_answer_is_paused_and_resumed(router):
    flags = ["--predictor", "testbed.pausing:AlwaysLong"]
    environment = {"PYTHONPATH": str(Path(__file__).parents[2])}
    body = {"model": "Org/One:Q8", "messages": ESSAY, "max_tokens": 120, "ignore_eos": True, "stream": True}
    headers = {"X-Headway-Class": "batch", "X-Request-Id": "essay"}
    with Headway(router.url, flags=flags, environment=environment) as headway:
        url = headway.url + _CHAT
        with httpx.stream("POST", url, json=body, headers=headers, timeout=120, trust_env=False) as essay:
            for number, _ in enumerate(essay.iter_lines()):
                if number == 12:
                    ask(headway, "Org/One:Q8")
        record = headway.record("essay")
    assert (record["outcome"], record["pauses"], record["output_tokens"]) == ("completed", 1, 120)


def test_an_idle_server_falls_asleep_and_is_woken_only_when_a_request_would_wait(real_servers):
    def is_asleep():
        return get(f"{dozer.url}/props")["is_sleeping"]

    dozer = LlamaServer(flags=["--sleep-idle-seconds", "6"])  # longer than the time between two probes
    with dozer, LlamaServer() as awake, Headway(dozer.url, awake.url) as headway:
        eventually(lambda: "backend-1 is asleep" in headway.log, timeout_s=30)
        doctor(dozer)
        assert {ask(headway).headers["x-headway-backend"] for _ in range(4)} == {"backend-2"}
        assert is_asleep()
        with ThreadPoolExecutor(6) as pool:
            answers = pool.map(lambda _: ask(headway, text="Count to 99.", max_tokens=12), range(6))
            assert {each.headers["x-headway-backend"] for each in answers} == {"backend-1", "backend-2"}


def test_a_prompt_goes_to_the_server_whose_context_it_fits(real_servers):
    small = LlamaServer(flags=["--ctx-size", "256"])
    with (
        small,
        LlamaServer() as large,
        Headway(small.url, large.url, config={"routing": "round-robin"}) as headway,
    ):
        assert {ask(headway, text="word " * 300).headers["x-headway-backend"] for _ in range(3)} == {
            "backend-2"
        }
        assert ask(headway).headers["x-headway-backend"] == "backend-1"
