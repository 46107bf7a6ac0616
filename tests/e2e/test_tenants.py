"""What an ordinary key can do to a real Ollama and a real llama-server."""

from datetime import UTC, datetime

import httpx
import pytest

from testbed.servers import Headway
from tests.e2e.waiting import eventually

CONFIG = {"tenants": [{"name": "chat", "keys": ["chat"]}, {"name": "ops", "keys": ["ops"], "admin": True}]}
HI = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "stream": False}


def keyed(server):
    with Headway(server.url, config=CONFIG) as headway:
        options = {"base_url": headway.url, "timeout": 120, "trust_env": False}
        with httpx.Client(headers={"x-api-key": "chat"}, **options) as client:
            yield client


@pytest.fixture(scope="module")
def ollama(ollama_pair):
    yield from keyed(ollama_pair[0])


@pytest.fixture(scope="module")
def llama(llama_pair):
    yield from keyed(llama_pair[0])


def hours_kept(client):
    models = [each for each in client.get("/api/ps").json()["models"] if each["name"].startswith("smol")]
    return [
        round((datetime.fromisoformat(each["expires_at"]) - datetime.now(UTC)).total_seconds() / 3600)
        for each in models
    ]


@pytest.mark.parametrize("field", [{"keep_alive": 0}, {"keep_alive": -1}, {"Keep_Alive": "1ms"}])
def test_a_tenant_can_neither_unload_nor_pin_a_model(ollama, field):
    ollama.post("/api/chat", json=HI | {"options": {"num_predict": 1}} | field).raise_for_status()
    assert eventually(lambda: hours_kept(ollama) == [1])  # the server's own setting


def test_an_admin_can_unload_it(ollama):
    unload = {"model": "smol", "keep_alive": 0}
    assert ollama.post("/api/generate", json=unload).status_code == 403
    ollama.post("/api/generate", json=unload, headers={"x-api-key": "ops"}).raise_for_status()
    assert eventually(lambda: not hours_kept(ollama))


@pytest.mark.parametrize(
    ("origin", "allowed"), [("http://localhost:5173", True), ("http://example.invalid", False)]
)
def test_a_wrong_key_is_readable_by_the_pages_that_ollama_admits(ollama, origin, allowed):
    response = ollama.post("/api/chat", json=HI, headers={"x-api-key": "wrong", "origin": origin})
    assert response.status_code == 401
    assert response.headers.get("access-control-allow-origin") == (origin if allowed else None)


def test_llama_servers_slots_and_paths_are_an_admins(llama):
    assert llama.get("/slots").status_code == 403
    assert llama.get("/slots", headers={"x-api-key": "ops"}).status_code == 200
    props = llama.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert (props["model_path"], props["total_slots"]) == ("smol.gguf", 1)


@pytest.mark.parametrize("engine", ["ollama", "llama"])
def test_a_response_with_its_owners_mark_is_accepted(request, engine):
    body = {"model": "smol", "input": "Hi", "max_output_tokens": 2}
    assert (
        request.getfixturevalue(engine).post("/v1/responses", json=body).raise_for_status().json()["output"]
    )
