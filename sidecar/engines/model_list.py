"""The models that a server lists at /v1/models, and the model queue of each name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from policies.queue_key import DEFAULT_QUEUE, QueueKey
from sidecar.protocols import Json
from sidecar.protocols.reading import positive_count, section

Value = TypeVar("Value")

_DEFAULT_NAMESPACE = re.compile(r"^(?:[^/]+/)?library/")


@dataclass(frozen=True, slots=True)
class ModelList:
    queue_keys: dict[str, QueueKey] = field(default_factory=dict)  # by each name that a request may use
    bases: frozenset[str] = frozenset()  # the models of those queues
    adapters: frozenset[str] = frozenset()
    spellings: frozenset[str] = frozenset()  # each name that a fleet's queue may have for one of these models
    owners: frozenset[str] = frozenset()
    context_tokens: dict[str, int] = field(default_factory=dict)  # by base model, where the list says

    def base_of(self, name: str) -> str:
        return self.queue_keys.get(name, DEFAULT_QUEUE).model

    def by_spelling(self, by_base: Mapping[str, Value]) -> dict[str, Value]:
        """The same values, also under every other name that a fleet's queue may have for each model."""
        names = ((name, key.model) for name, key in self.queue_keys.items() if key.model in by_base)
        return {each: by_base[base] for name, base in names for each in _spellings(name)} | dict(by_base)


def entries_in(listing: Json) -> list[Json]:
    data = listing.get("data")
    return [each for each in (data if isinstance(data, list) else ()) if _text(each, "id")]


def read_model_list(listing: Json) -> ModelList:
    """Names with one `root` are one model, and an entry with a `parent` is a LoRA adapter."""
    entries = entries_in(listing)
    base_of: dict[str, str] = {}
    by_root: dict[str, str] = {}
    adapters = {entry["id"]: parent for entry in entries if (parent := _text(entry, "parent"))}
    for entry in entries:
        if entry["id"] not in adapters:
            base = by_root.setdefault(_text(entry, "root") or entry["id"], _spaceless(entry["id"]))
            base_of |= dict.fromkeys((entry["id"], *_aliases(entry)), base)
    base_of |= {name: base_of.get(parent) or _spaceless(parent) for name, parent in adapters.items()}
    spellings = {spelling for name in base_of for spelling in _spellings(name)}
    return ModelList(
        {name: QueueKey(base) for name, base in base_of.items()},
        frozenset(base_of.values()),
        frozenset(adapters),
        frozenset({*base_of.values(), *spellings}),
        frozenset(_text(entry, "owned_by") for entry in entries),
        {base_of[entry["id"]]: tokens for entry in entries if (tokens := _context_tokens(entry))},
    )


def full_name(model: str) -> str:
    """Ollama's one spelling for each model."""
    name = _DEFAULT_NAMESPACE.sub("", _spaceless(model.lower()))
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _spellings(name: str) -> tuple[str, str]:
    """Another backend may know the model by another of its names, and an Ollama adds a tag to any name."""
    return _spaceless(name), full_name(name)


def _context_tokens(entry: Json) -> int | None:
    stated = entry.get("max_model_len") or entry.get("context_length") or section(entry, "meta").get("n_ctx")
    return positive_count(stated)


def _spaceless(name: str) -> str:
    """In the text of a `QueueKey`, a space ends the model."""
    return name.replace(" ", "_")


def _aliases(entry: Json) -> list[str]:
    aliases = entry.get("aliases")
    return [each for each in aliases if each and isinstance(each, str)] if isinstance(aliases, list) else []


def _text(entry: object, key: str) -> str:
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, str) else ""
