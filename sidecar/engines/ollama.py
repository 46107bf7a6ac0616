"""Ollama: slots belong to each loaded model, and it does not say how many there are."""

import contextlib
from typing import Any

import httpx
import orjson

from policies.endpoints.capacity import Capacity
from policies.queue_key import QueueKey
from sidecar.engines import ollama_resuming
from sidecar.engines.base import (
    JSON_TYPE,
    UNKNOWN_SLOTS,
    Call,
    Engine,
    ResumeMethod,
    SlotProbe,
    Unhealthy,
    object_in,
)
from sidecar.engines.model_list import full_name
from sidecar.engines.ollama_resuming import GENERATE_PATH
from sidecar.protocols import Json, Work
from sidecar.protocols.continuations.base import CHAT_PATH, COMPLETIONS_PATH, Continuation
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import objects_in, positive_count, section, text_of

_CLOUD_QUEUE = QueueKey("(cloud)")
_FIRST_TURN = "This turn is dropped if the rest does not fit."


class Ollama(Engine):
    kind = "ollama"
    newest_checked = "0.33.0"
    takes_probes = True
    own_api = "ollama"
    own_queue = _CLOUD_QUEUE
    resumed_paths = ("/api/chat", GENERATE_PATH, CHAT_PATH, COMPLETIONS_PATH, "/v1/messages", "/v1/responses")
    streams_all_of_a_reply = withholds_calls = True
    template_advice = (
        "Ollama can resume most closed templates, but not in a request with tools. Unless the model has a "
        "RENDERER, create it with a TEMPLATE that writes no end marker after a last assistant message; "
        "see docs/scheduling.md."
    )
    context_advice = "Raise OLLAMA_CONTEXT_LENGTH, or num_ctx."
    install_advice = "Run `ollama pull MODEL`."

    def __init__(self, http: httpx.AsyncClient, slots: int | None) -> None:
        super().__init__(http, slots)
        self._installed: set[str] = set()
        self._running: dict[str, Json] = {}
        self._remote: set[str] = set()
        self._digests: dict[str, str] = {}  # of the models that are on its own disk
        self._thinks: dict[str, bool] = {}  # by digest, since a name can be given to another model

    async def recognises(self) -> bool:
        # llama.cpp imitates /api/tags, but has no /api/version.
        return "version" in await self.get("/api/version")

    async def refresh(self) -> None:
        self.version = self.version or str((await self.get("/api/version")).get("version", ""))
        installed = await self._models("/api/tags")
        self._installed = set(installed)
        self._remote = {name for name, entry in installed.items() if entry.get("remote_host")}
        local = (name for name in installed if name not in self._remote)
        self._digests = {name: digest for name in local if (digest := text_of(installed[name], "digest"))}
        self._thinks = {each: self._thinks[each] for each in self._digests.values() if each in self._thinks}
        self._running = await self._models("/api/ps")
        self.loaded = frozenset(self._running)

    def capacity(self) -> Capacity:
        tried = {**self.found_slots, **{each: self.found_slots.get(each, 1) + 1 for each in self.on_trial}}
        slots_by_queue = {**({} if self.fixed_slots else tried), _CLOUD_QUEUE: UNKNOWN_SLOTS}
        return Capacity(
            self.fixed_slots or 1,
            per_model=True,
            slots_by_queue=slots_by_queue,
            installed=frozenset(self._installed - self._remote),
            context_tokens={
                name: tokens
                for name, entry in self._running.items()
                if (tokens := positive_count(entry.get("context_length")))
            },
        )

    def models(self) -> list[str]:
        return sorted(self._installed)

    def has_model(self, name: str) -> bool:
        return full_name(name) in self._installed

    def base_model(self, name: str) -> str:
        return full_name(name)

    def models_in_memory(self) -> list[str]:
        return sorted(self.loaded)

    def sample_chat(self, model: str) -> Call:
        """Another context size than the loaded one would load the model again."""
        context_tokens = positive_count(self._running[model].get("context_length"))
        options = {"num_ctx": context_tokens} if context_tokens else {}
        return Call("/api/chat", super().sample_chat(model).body | {"options": options})

    def slot_probe(self) -> SlotProbe | None:
        return None if self.fixed_slots else self._generate_one_token

    def known_slots(self) -> int:
        return self.fixed_slots or max(self.found_slots.values(), default=1)

    def queue_key(self, work: Work) -> QueueKey:
        name = full_name(work.prompt.model)
        if name in self._remote or name.endswith((":cloud", "-cloud")):
            return _CLOUD_QUEUE
        return QueueKey(name, work.runner_options)

    def forget(self) -> None:
        super().forget()
        self.loaded = frozenset()
        self.version = ""

    async def _generate_one_token(self, queue_key: QueueKey) -> bool:
        """Uses the model queue's own runner options, or Ollama would load the model again."""
        name, options = queue_key
        body = {"model": name, "prompt": "Hi", "raw": True, "stream": False}
        body["options"] = {**orjson.loads(options or "{}"), "num_predict": 1}
        return (await self.http.post("/api/generate", json=body, timeout=None)).is_success

    async def is_known_to_think(self, model: str) -> bool:
        return ollama_resuming.thinks(await self.post("/api/show", {"model": model}))

    def unsurveyed_models(self) -> list[str]:
        unsurveyed = (name for name, digest in self._digests.items() if digest not in self._thinks)
        return sorted(unsurveyed, key=lambda name: name not in self.loaded)

    async def survey(self, model: str) -> None:
        if digest := self._digests.get(model):
            with contextlib.suppress(Unhealthy):  # it is asked again after the next check
                shown = object_in(await self.ask("/api/show", {"model": model}))
                self._thinks[digest] = ollama_resuming.thinks(shown)

    def thinks_unasked(self, model: str, path: str) -> bool:
        """On every route, Ollama turns thinking on for a model that is capable of it."""
        return self._thinks.get(self._digests.get(full_name(model), ""), False)

    def hides_thinking(self, path: str) -> bool:
        return path == COMPLETIONS_PATH

    async def resume_methods(
        self, original: Call, continuation: Continuation, words: Words
    ) -> list[ResumeMethod]:
        if not (shown := await self.post("/api/show", {"model": original.body.get("model")})):
            return []
        takes_generate = continuation.takes_generate
        return ollama_resuming.resume_methods(shown, original, words, takes_generate=takes_generate)

    def generate_call(self, original: Call, prompt: str) -> Call:
        return ollama_resuming.generate_call(original, prompt)

    def unstreamed_reply(self, path: str, assembled: Json) -> tuple[bytes, Json]:
        if path == "/v1/messages":
            for block in objects_in(assembled, "content"):
                block.pop("signature", None)
        elif path == "/v1/responses" and "output" in assembled:
            assembled["output"] = _unstreamed_output(assembled)
        return JSON_TYPE if path.startswith("/api/") else b"application/json", assembled

    async def render(self, path: str, body: Json) -> str | None:
        """Loads the model if it is not loaded. Drops the first messages of a chat that does not fit."""
        path, body = _for_one_token(path, body)
        answer = await self.post(path, body | {"_debug_render_only": True, "truncate": True})
        rendered = section(answer, "_debug_info").get("rendered_template")
        return rendered if isinstance(rendered, str) else None

    async def has_room_for(self, rendered: str, body: Json) -> bool:
        """A chat that renders whole has room. A prompt is only cut as it runs, so it is tried as a chat."""
        if "messages" in body:
            return True
        turns = ("user", _FIRST_TURN), ("assistant", "Yes."), ("user", rendered)
        chat: Json = {key: body[key] for key in ("model", "options", "keep_alive") if key in body}
        chat["messages"] = [{"role": role, "content": content} for role, content in turns]
        return _FIRST_TURN in (await self.render("/api/chat", chat) or "")

    async def count_prompt(self, path: str, body: Json) -> int | None:
        """Ollama counts only what it runs. That is quick while the slot still has the prompt cached."""
        answer = await self.post(*_for_one_token(path, body))
        return positive_count(
            answer.get("prompt_eval_count") or section(answer, "usage").get("prompt_tokens")
        )

    async def _models(self, path: str) -> dict[str, dict[str, Any]]:
        entries = (await self.get(path)).get("models")
        return {
            full_name(str(entry.get("name", ""))): entry
            for entry in (entries if isinstance(entries, list) else ())
            if isinstance(entry, dict)
        }


def _unstreamed_output(response: Json) -> list[Json]:
    """It has either calls or a message, which may be empty. A stream can have both, or neither."""
    items = objects_in(response, "output")
    kinds = [item.get("type") for item in items]
    if "function_call" in kinds:
        return [item for item in items if item.get("type") != "message"]
    part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
    item_id = f"msg_{text_of(response, 'id').removeprefix('resp_')}"
    empty = {"id": item_id, "type": "message", "status": "completed", "role": "assistant", "content": [part]}
    return items if "message" in kinds else [*items, empty]


def _for_one_token(path: str, body: Json) -> Call:
    if path == COMPLETIONS_PATH:  # it leaves the rendered prompt out of its reply
        path, body = GENERATE_PATH, ollama_resuming.as_generate(Call(path, body))
    unstreamed = {key: value for key, value in body.items() if key != "stream_options"} | {"stream": False}
    if path.startswith("/api/"):
        return Call(path, unstreamed | {"options": section(body, "options") | {"num_predict": 1}})
    return Call(path, unstreamed | {"max_tokens": 1})
