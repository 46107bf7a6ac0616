"""Real clients, through Headway with no configuration, to real Ollama. `make test-clients` runs these."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from testbed import clients
from testbed.clients.agents import AGENTS, run_agent
from testbed.clients.litellm import LiteLlm
from testbed.clients.model import ENDLESS, LAST_WORD, MODEL, TITLE, create_model
from testbed.clients.open_webui import OpenWebUi, Person
from testbed.servers import Headway, Ollama
from tests.e2e.waiting import eventually

pytestmark = pytest.mark.timeout(600)

CALLS, WAIT_S = 2, 600
KEY = "sk-only-for-tests"
NAMES_PEOPLE = {"ENABLE_FORWARD_USER_INFO_HEADERS": "true"}


@pytest.fixture(scope="module")
def ollama(request):
    if not request.config.getoption("--clients"):
        pytest.skip(clients.NOT_INSTALLED)
    with Ollama() as server:
        create_model(server, calls=CALLS)
        yield server


@pytest.fixture
def headway(ollama):
    with Headway(ollama.url) as proxy:
        yield proxy


def gateway_before(url, names_people=False):
    routes = {
        "native": {"model": f"ollama_chat/{MODEL}", "api_base": url},
        "compatible": {"model": f"openai/{MODEL}", "api_base": f"{url}/v1", "api_key": "ollama"},
    }
    models = [{"model_name": name, "litellm_params": route} for name, route in routes.items()]
    general = {"master_key": KEY, "forward_client_headers_to_llm_api": names_people}
    own = {"add_user_information_to_llm_headers": names_people}
    return LiteLlm({"model_list": models, "general_settings": general, "litellm_settings": own})


def ask_gateway(gateway, route, **fields):
    with openai.OpenAI(base_url=gateway.url, api_key=KEY, timeout=None, max_retries=0) as client:
        messages = [{"role": "user", "content": "Why is the sky blue?"}]
        chunks = client.chat.completions.create(model=route, messages=messages, stream=True, **fields)
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def settled(headway, count):
    eventually(lambda: len(headway.records()) >= count)
    return headway.records()


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_is_known_and_finishes_its_run(headway, name):
    assert LAST_WORD in run_agent(name, headway.url)
    requests = 1 if name == "aider" else CALLS + 1  # it has no tools
    records = settled(headway, requests)
    assert {(each["client"], each["tenant"]) for each in records} == {(name, f"{name}@127.0.0.1")}
    steps = [each for each in records if each["class"] == "agent" and each["outcome"] == "completed"]
    assert len(steps) >= requests
    assert any(each["class"] == "standard" for each in records) == (name == "opencode")  # its title


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_is_not_upset_by_pings(ollama, name):
    with Headway(ollama.url, config={"queue": {"ping_interval_s": 0.005}}) as headway:
        assert LAST_WORD in run_agent(name, headway.url)


@pytest.mark.parametrize(
    "environment",
    [{}, NAMES_PEOPLE, NAMES_PEOPLE | {"FORWARD_USER_INFO_HEADER_JWT_SECRET": "only for tests " * 3}],
    ids=["as installed", "headers", "token"],
)
def test_open_webuis_chat_goes_before_its_title_tags_and_follow_ups(headway, environment):
    with OpenWebUi(headway.url, environment) as server, Person(server, "Zoë") as person:
        chat = person.ask("Why is the sky blue?")
        assert chat.over.wait(120)
    assert (chat.text.endswith(LAST_WORD), chat.title) == (True, TITLE)
    records = settled(headway, 4)
    assert sorted(each["class"] for each in records) == ["interactive", *["standard"] * 3]
    assert {each["client"] for each in records} == {"open-webui"}
    assert {each["tenant"] for each in records} == {person.id if environment else "open-webui@127.0.0.1"}
    assert "Zo" not in headway.log


def test_litellm_names_its_people_if_it_is_told_to(headway):
    with gateway_before(headway.url, names_people=True) as gateway:
        for route in ("native", "compatible"):
            assert ask_gateway(gateway, route, user="u7").endswith(LAST_WORD)
    assert [each["tenant"] for each in settled(headway, 2)] == ["u7", "u7"]


@contextlib.contextmanager
def holding_the_slot(headway):
    body = {
        "model": MODEL,
        "messages": [{"role": "system", "content": ENDLESS}, {"role": "user", "content": "Go."}],
    }

    def read_until_released():
        headers = {"X-Headway-Preempt": "off"}
        with httpx.stream(
            "POST", f"{headway.url}/api/chat", json=body, headers=headers, timeout=120
        ) as reply:
            next(line for line in reply.iter_lines() if released)

    released = False
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(read_until_released)
        try:
            eventually(lambda: headway.metric("headway_running_requests") == [1])
            yield
        finally:
            released = True
        holder.result()


@pytest.mark.timeout(WAIT_S + 900)
def test_every_client_survives_ten_minutes_in_the_queue(headway):
    expected = {f"{name}@127.0.0.1" for name in (*AGENTS, "open-webui", "litellm", "asyncopenai")}

    def waiting_tenants():
        return {each["tenant"] for each in httpx.get(f"{headway.admin_url}/api/v1/queue").json()["waiting"]}

    with (
        OpenWebUi(headway.url) as server,
        Person(server) as person,
        gateway_before(headway.url) as gateway,
        ThreadPoolExecutor(len(expected)) as pool,
    ):
        with holding_the_slot(headway):
            chat = person.ask("Why is the sky blue?")
            answers = [pool.submit(run_agent, name, headway.url, WAIT_S + 600) for name in AGENTS]
            answers += [pool.submit(ask_gateway, gateway, route) for route in ("native", "compatible")]
            eventually(lambda: waiting_tenants() == expected, 180)
            time.sleep(WAIT_S)
        assert all(LAST_WORD in each.result() for each in answers)
        assert chat.over.wait(120)
    assert (chat.text.endswith(LAST_WORD), chat.title) == (True, TITLE)
    records = headway.records()
    survivors = [
        each for each in records if each["outcome"] == "completed" and each["queue_ms"] > WAIT_S * 1000
    ]
    assert {each["tenant"] for each in survivors} == expected
    # opencode exits when its run is over, and does not wait for its title.
    assert {(each["client"], each["class"]) for each in records if each["gave_up"]} <= {
        ("opencode", "standard")
    }
