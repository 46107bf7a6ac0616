"""llama-server, which reports its slots: with one model, or as a router that starts a server for each.

Nothing that a probe asks wakes it, restarts its idle timer, or loads a model.
"""

import dataclasses
import re
from urllib.parse import urlencode

import httpx

from policies.endpoints.capacity import Capacity, Sleep
from sidecar.engines.base import JSON_TYPE, Engine, Unhealthy, object_in
from sidecar.engines.model_list import entries_in
from sidecar.engines.on_demand import AUTO_SLOTS, Size, llama_server_size, on_demand
from sidecar.protocols.continuations.base import CHAT_PATH, COMPLETIONS_PATH
from sidecar.protocols.continuations.openai import first_choice
from sidecar.protocols.reading import Json, objects_in, positive_count, section, text_of

_CHAT_PATHS = (CHAT_PATH, "/chat/completions", "/v1/messages", "/v1/responses", "/responses")
_WRITES_THINKING = re.compile(r"think(?:ing)?\|?[>\]]|channel\|?>(?:analysis|thought)", re.IGNORECASE)
# To turn thinking off, a template ends the prompt with a block that is already closed.
_ENDS_THINKING = re.compile(r"(?:(?:/|end_)[\w:]*think(?:ing)?\|?[>\]]|<channel\|>)\Z", re.IGNORECASE)
_MAX_TAG_CHARS = 32


@dataclasses.dataclass(slots=True)
class _Template:
    text: str = ""
    thinks: bool = False  # as far as we know
    was_rendered: bool = False

    @classmethod
    def of(cls, props: Json) -> "_Template":
        text = text_of(props, "chat_template")
        return cls(text, bool(_WRITES_THINKING.search(text)))


class LlamaCpp(Engine):
    kind = "llama.cpp"
    newest_checked = "b9222"
    takes_probes = True
    # With this header, an answer runs on after its client has left.
    withheld_headers = frozenset({b"x-conversation-id"})
    resumed_paths = (*_CHAT_PATHS, COMPLETIONS_PATH, "/completion", "/completions")
    streams_all_of_a_reply = counts_without_a_slot = True
    template_advice = "Start llama-server without --no-prefill-assistant, or give it another --chat-template."
    context_advice = "Raise --ctx-size."

    def __init__(self, http: httpx.AsyncClient, slots: int | None) -> None:
        super().__init__(http, slots)
        self._size: Size | None = None  # it keeps this from us when it wants an API key
        self._router: Json = {}  # its /props, if it is one
        self._sizes: dict[str, Size] = {}  # a router's, by model
        self._reported: dict[str, tuple[object, Size]] = {}  # with the command line of that run
        self._chat_templates: dict[str, _Template] = {}  # a router's by model, and else under ""

    async def recognises(self) -> bool:
        # Not by /health, which makes SGLang generate a token.
        response = await self.http.get("/props")
        return response.headers.get("server") == "llama.cpp" or "total_slots" in object_in(response)

    async def refresh(self) -> None:
        props, listing = await self.get("/props"), await self.refresh_listing()
        self.version, self._size = str(props.get("build_info", "")), _size_in(props)
        self.sleep = Sleep.UNTIL_ASKED if props.get("is_sleeping") is True else Sleep.AWAKE
        self._router = props if props.get("role") == "router" else {}
        if not self._router and text_of(props, "chat_template") != self._template_of("").text:
            self._chat_templates[""] = _Template.of(props)
        await self._read_instances(entries_in(listing) if self._router else [])

    def capacity(self) -> Capacity:
        capacity = super().capacity()
        if self._router:
            capacity = dataclasses.replace(
                capacity,
                slots=self.fixed_slots or AUTO_SLOTS,
                models=frozenset(),
                one_model_at_a_time=self._router.get("max_instances") == 1,
            )
            return on_demand(capacity, self.model_list, self._sizes, bool(self.fixed_slots))
        if (size := self._size) is None:
            return capacity
        tokens = size.context_tokens
        return dataclasses.replace(
            capacity,
            slots=self.fixed_slots or size.slots,
            adaptive=False,
            keeps_prompts=True,
            # It does not say whether its slots share one cache, as the default number of them does.
            kv_tokens=tokens and tokens * (1 if size.slots == AUTO_SLOTS else size.slots),
            context_tokens=dict.fromkeys(self.model_list.spellings, tokens) if tokens else {},
        )

    def models_in_memory(self) -> list[str]:
        if not self._router:
            return super().models_in_memory()
        names = {key.model: name for name, key in reversed(self.model_list.queue_keys.items())}
        return sorted(name for model, name in names.items() if model in self.loaded)

    def forget(self) -> None:
        super().forget()
        self._chat_templates.clear()

    def unsurveyed_models(self) -> list[str]:
        """Rendering a prompt would wake a model."""
        templates = ((name, self._template_of(name)) for name in self.models_in_memory())
        return [name for name, template in templates if template.thinks and not template.was_rendered]

    async def survey(self, model: str) -> None:
        """Only a rendered prompt shows the template's default, and what the server's flags make of it."""
        template, prompt = self._template_of(model), await self.render(*self.sample_chat(model))
        template.was_rendered = True
        template.thinks &= not _ENDS_THINKING.search((prompt or "").rstrip()[-_MAX_TAG_CHARS:])

    def thinks_unasked(self, model: str, path: str) -> bool:
        return path in _CHAT_PATHS and self._template_of(model).thinks

    def unstreamed_reply(self, path: str, assembled: Json) -> tuple[bytes, Json]:
        for call in objects_in(section(first_choice(assembled), "message"), "tool_calls"):
            call.pop("index", None)
        if path.endswith("/responses") and "created_at" in assembled:
            assembled["completed_at"] = assembled["created_at"]
            for item in objects_in(assembled, "output"):
                item.setdefault("status", "completed")
        return JSON_TYPE, assembled

    async def render(self, path: str, body: Json) -> str | None:
        rendered = (await self._ask("/apply-template", body) if path == CHAT_PATH else body).get("prompt")
        return rendered if isinstance(rendered, str) else None

    async def has_room_for(self, rendered: str, body: Json) -> bool:
        size = self._size or self._sizes.get(self.base_model(str(body.get("model"))), Size())
        return 0 < await self._count(rendered, body) < (size.context_tokens or 0)

    async def count_prompt(self, path: str, body: Json) -> int | None:
        rendered = await self.render(path, body)
        return await self._count(rendered, body) if rendered else None

    def _template_of(self, model: str) -> _Template:
        return self._chat_templates.get(self.base_model(model) if self._router else "") or _Template()

    async def _count(self, text: str, body: Json) -> int:
        model = {"model": body.get("model")} if self._router else {}
        tokens = (await self._ask("/tokenize", {"content": text} | model)).get("tokens")
        return len(tokens) if isinstance(tokens, list) else 0

    async def _ask(self, path: str, body: Json) -> Json:
        return await self.post(f"{path}?autoload=false" if self._router else path, body)

    async def _read_instances(self, entries: list[Json]) -> None:
        """A sleeping model counts as not loaded, since waking it is a load."""
        sizes, loaded, reported = {}, {}, {}
        for entry in entries:
            model, status = self.base_model(entry["id"]), section(entry, "status")
            state, command = status.get("value"), status.get("args")
            stated = llama_server_size([*map(str, command)] if isinstance(command, list) else [])
            setup = status.get("preset") or command
            if (known := self._reported.get(model)) and known[0] == setup:
                reported[model] = known
            if state == "loaded":
                loaded[model] = entry
                is_new = model not in reported or model not in self.loaded
                if is_new and (size := _size_in(props := await self._props_of(entry))):
                    reported[model], self._chat_templates[model] = (setup, size), _Template.of(props)
            if state in ("loaded", "sleeping") or self._router.get("models_autoload") is not False:
                sizes[model] = reported[model][1] if model in reported else stated
        self._sizes, self._reported = sizes, reported
        self.loaded = frozenset(self.model_list.by_spelling(loaded))

    async def _props_of(self, entry: Json) -> Json:
        try:
            return await self.get(f"/props?{urlencode({'model': entry['id']})}&autoload=false")
        except Unhealthy:  # that model's server has just gone, which says nothing of the router
            return {}


def _size_in(props: Json) -> Size | None:
    slots = positive_count(props.get("total_slots"))
    context_tokens = positive_count(section(props, "default_generation_settings").get("n_ctx"))
    return Size(slots, context_tokens) if slots else None
