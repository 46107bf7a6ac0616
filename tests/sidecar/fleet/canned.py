"""A server that answers from a table, and what real vLLM 0.32 on the CPU put in one.

It opens no socket, so an engine class can be tested alone, with no server to start or stop.
"""

from pathlib import Path

import httpx

from predictor import Prompt
from sidecar.engines.base import Engine
from sidecar.engines.registry import detect
from sidecar.protocols import Work

CAPTURES = Path(__file__).with_name("vllm-0.32")


def captured_vllm():
    files = {"/metrics": "metrics.txt", "/v1/models": "models.json", "/version": "version.json"}
    return {path: (CAPTURES / name).read_text() for path, name in files.items()}


def listing(*names, **fields):
    return {"data": [{"id": name, **fields} for name in names]}


def client_for(pages):
    """A page is text, JSON, a status or a function of the request. The table may change later."""

    def answer(request):
        page = pages.get(request.url.path, 404)
        if callable(page):
            return page(request)
        if isinstance(page, int):
            return httpx.Response(page)
        return httpx.Response(200, text=page) if isinstance(page, str) else httpx.Response(200, json=page)

    return httpx.AsyncClient(base_url="http://engine.invalid", transport=httpx.MockTransport(answer))


async def engine_for(pages, slots=None):
    generic = Engine(client_for(pages), slots)
    engine = await detect(generic, generic.read_listing)
    await engine.refresh()
    return engine


def work_for(model):
    return Work(Prompt(turns=(), model=model), 1, 1)
