"""The rules for Open WebUI, on the prompts and headers that its source sends."""

import pytest
import yaml

from policies.simulation.slot_engine import EngineSpec
from sidecar.config.variables import expand
from sidecar.tools.demo.server import MODEL, SimulatedServer
from tests.docs.pages import CHECKOUT, blocks
from tests.support.proxy import chat, running_proxy

DOCS = CHECKOUT / "docs"
KEYS = {"CHAT_KEY": "chat", "ETL_KEY": "etl", "OPS_KEY": "ops"}
CLASSES = {
    "### Task:\nGenerate a concise title summarizing the chat history.": "batch",
    "### Task:\nGenerate a concise, 3-5 word title with an emoji": "batch",
    "### Task:\nGenerate 1-3 broad tags categorizing the main themes": "batch",
    "### Task:\nSuggest 3-5 relevant follow-up questions": "batch",
    "### Task:\nRespond to the user query using the provided context": "interactive",
    "Why is the sky blue?": "interactive",
}


@pytest.mark.parametrize(
    "config",
    [blocks(DOCS / "recipes.md")[0].text, (DOCS / "headway.example.yaml").read_text()],
    ids=["recipe", "example"],
)
async def test_open_webuis_chores_wait_and_its_people_do_not(config):
    settings = {
        name: value for name, value in yaml.safe_load(expand(config, KEYS)).items() if name != "backends"
    }
    headers = {"X-OpenWebUI-User-Id": "ada", "Authorization": "Bearer chat"}
    async with SimulatedServer(EngineSpec()) as ollama, running_proxy(ollama, **settings) as proxy:
        for index, (prompt, service_class) in enumerate(CLASSES.items()):
            body = chat(prompt, model=MODEL, options={"num_predict": 1})
            (await proxy.post(body, "/api/chat", headers=headers)).raise_for_status()
            logged = (await proxy.record(index)).log_fields()
            assert (logged["tenant"], logged["class"]) == ("ada", service_class), prompt
