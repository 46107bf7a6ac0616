"""llama-swap, which starts a server for each model.

Any call that it passes on to a model starts that model, and restarts its idle timer. So sizes come from
the command lines that it lists, and no prompt is ever rendered, which rules out pausing.
"""

import dataclasses
import re

import httpx

from policies.endpoints.capacity import Capacity
from sidecar.engines.base import Engine
from sidecar.engines.llamacpp import LlamaCpp
from sidecar.engines.model_list import entries_in, read_model_list
from sidecar.engines.on_demand import Size, flag_value, llama_server_size, on_demand
from sidecar.protocols.reading import Json, section

_CONCURRENCY_LIMIT = 10  # its default, past which it answers 429
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_LLAMA_SERVER = re.compile(r"llama-server|/llama\.cpp:")  # the program, or its container image


class LlamaSwap(Engine):
    kind = "llama-swap"
    newest_checked = "v250"
    takes_probes = True
    withheld_headers = LlamaCpp.withheld_headers  # for the llama-servers behind it

    def __init__(self, http: httpx.AsyncClient, slots: int | None) -> None:
        super().__init__(http, slots)
        self._sizes: dict[str, Size] = {}  # by model, as of the last time that each ran

    async def recognises(self) -> bool:
        return isinstance((await self.get("/running")).get("running"), list)

    async def recognises_listing(self, generic: Engine) -> bool:
        return self.kind in generic.model_list.owners

    async def refresh(self) -> None:
        self.version = self.version or str((await self.get("/api/version")).get("version", ""))
        running = (await self.get("/running")).get("running")
        entries = entries_in(await self.refresh_listing())
        # Its aliases, and the entries that it may add for them, are one model with their target.
        named = [each | {"aliases": _about(each).get("aliases")} for each in entries if not _is_alias(each)]
        self.model_list = model_list = read_model_list({"data": named})
        if not isinstance(running, list):
            self._sizes, self.loaded = {}, frozenset()
            return
        # A peer's model, a selector or a profile is no process of its own.
        local = (
            self.base_model(str(each["id"])) for each in named if _about(each).get("type") in (None, "model")
        )
        sizes, ready = {model: self._sizes.get(model, Size()) for model in local}, {}
        for process in (each for each in running if isinstance(each, dict)):
            if (model := self.base_model(str(process.get("model")))) in sizes:
                sizes[model] = _size(str(process.get("cmd", "")))
                if process.get("state") == "ready":
                    ready[model] = process
        self._sizes, self.loaded = sizes, frozenset(model_list.by_spelling(ready))

    def capacity(self) -> Capacity:
        capacity = dataclasses.replace(super().capacity(), slots=self.fixed_slots or _CONCURRENCY_LIMIT)
        return on_demand(capacity, self.model_list, self._sizes, bool(self.fixed_slots))

    def forget(self) -> None:
        super().forget()
        self.version, self.loaded = "", frozenset()


def _about(entry: Json) -> Json:
    return section(section(entry, "meta"), "llamaswap")


def _is_alias(entry: Json) -> bool:
    return _about(entry).get("type") == "alias"


def _size(command: str) -> Size:
    command = _COMMENT.sub("", command)
    words = command.replace("=", " ").split()
    if _LLAMA_SERVER.search(command):
        return llama_server_size(words)
    return Size(
        flag_value(words, "--max-num-seqs", "--max-running-requests", "--parallel") or _CONCURRENCY_LIMIT,
        flag_value(words, "--max-model-len", "--context-length"),
    )
