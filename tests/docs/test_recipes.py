"""The recipes name the versions that `make test-clients` runs, and the example suits Open WebUI."""

import re

import yaml

from policies.simulation.slot_engine import EngineSpec
from sidecar.config.variables import expand
from sidecar.tools.demo.server import MODEL, SimulatedServer
from tests.docs.pages import CHECKOUT
from tests.support.client_shapes import SHAPES
from tests.support.proxy import running_proxy

DOCS = CHECKOUT / "docs"
KEYS = {"CHAT_KEY": "chat", "ETL_KEY": "etl", "OPS_KEY": "ops"}
CLASSES = {"chat": "interactive", "document question": "interactive", "title": "standard"}


def test_each_recipe_names_the_version_that_is_installed():
    installed = re.findall(
        r"_install \S+(?:@|==)([\d.]+)|open-webui==([\d.]+)", (CHECKOUT / ".ci/install-clients").read_text()
    )
    named = re.findall(r"^Run with [\w ]+ (\d+\.\d+\.\d+)", (DOCS / "recipes.md").read_text(), re.MULTILINE)
    assert len(named) == 7
    assert sorted(named) == sorted(map("".join, installed))


async def test_with_the_examples_key_open_webuis_chores_wait_and_its_people_do_not():
    settings = yaml.safe_load(expand((DOCS / "headway.example.yaml").read_text(), KEYS))
    del settings["backends"]
    headers = {"X-OpenWebUI-User-Id": "ada", "Authorization": "Bearer chat"}
    async with SimulatedServer(EngineSpec()) as ollama, running_proxy(ollama, **settings) as proxy:
        for index, (shape, service_class) in enumerate(CLASSES.items()):
            (
                await SHAPES[shape].send(proxy.post, headers, model=MODEL, options={"num_predict": 1})
            ).raise_for_status()
            record = await proxy.record(index)
            assert (record.tenant, record.service_class) == ("ada", service_class), shape
