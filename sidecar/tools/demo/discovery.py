"""Looks for an Ollama that the demo can use."""

import httpx

from sidecar.tools.bench.apis import UNREADABLE

_TIMEOUT_S = 3.0


class NoOllama(Exception):
    """Says what is missing."""


async def find_chat_model(url: str) -> str:
    """One that is loaded, so that the demo evicts nobody's; failing that, the smallest."""
    try:
        async with httpx.AsyncClient(base_url=url, timeout=_TIMEOUT_S, trust_env=False) as client:
            (await client.get("/api/version")).raise_for_status()
            installed = (await client.get("/api/tags")).json()["models"] or []
            loaded = {model["name"] for model in (await client.get("/api/ps")).json()["models"] or []}
            # A cloud model would spend its owner's quota.
            local = [model for model in installed if not model.get("remote_host")]
            for model in sorted(local, key=lambda model: (model["name"] not in loaded, model["size"])):
                shown = (await client.post("/api/show", json={"model": model["name"]})).json()
                if "completion" in shown.get("capabilities", ()):
                    return str(model["name"])
    except (httpx.HTTPError, *UNREADABLE) as error:
        raise NoOllama(f"no Ollama answers at {url}") from error
    raise NoOllama(f"the Ollama at {url} has no chat model")
