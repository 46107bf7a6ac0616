"""The models that a server lists at /v1/models, and the model queue of each name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from sidecar.protocols import Json
from sidecar.protocols.reading import positive_count, section

Value = TypeVar("Value")

_DEFAULT_NAMESPACE = re.compile(r"^(?:[^/]+/)?library/")


@dataclass(frozen=True, slots=True)
class ModelList:
    queue_keys: dict[str, str] = field(default_factory=dict)  # by each name that a request may use
    bases: frozenset[str] = frozenset()  # the model queues, one for each base model
    adapters: frozenset[str] = frozenset()
    spellings: frozenset[str] = (
        frozenset()
    )  # every model queue that a fleet may choose for one of these names
    owners: frozenset[str] = frozenset()
    context_tokens: dict[str, int] = field(default_factory=dict)  # by model queue, where the list says

    def by_spelling(self, by_queue: Mapping[str, Value]) -> dict[str, Value]:
        """The same, under every model queue that a fleet may choose for each of these models."""
        names = ((name, queue_key) for name, queue_key in self.queue_keys.items() if queue_key in by_queue)
        return {each: by_queue[queue_key] for name, queue_key in names for each in _spellings(name)} | dict(
            by_queue
        )


def entries_in(listing: Json) -> list[Json]:
    data = listing.get("data")
    return [each for each in (data if isinstance(data, list) else ()) if _text(each, "id")]


def read_model_list(listing: Json) -> ModelList:
    """Names with one `root` are one model, and an entry with a `parent` is a LoRA adapter."""
    entries = entries_in(listing)
    queue_keys: dict[str, str] = {}
    by_root: dict[str, str] = {}
    adapters = {entry["id"]: parent for entry in entries if (parent := _text(entry, "parent"))}
    for entry in entries:
        if entry["id"] not in adapters:
            queue_key = by_root.setdefault(_text(entry, "root") or entry["id"], _as_queue_key(entry["id"]))
            queue_keys |= dict.fromkeys((entry["id"], *_aliases(entry)), queue_key)
    queue_keys |= {name: queue_keys.get(parent) or _as_queue_key(parent) for name, parent in adapters.items()}
    spellings = {spelling for name in queue_keys for spelling in _spellings(name)}
    return ModelList(
        queue_keys,
        frozenset(queue_keys.values()),
        frozenset(adapters),
        frozenset({*queue_keys.values(), *spellings}),
        frozenset(_text(entry, "owned_by") for entry in entries),
        {queue_keys[entry["id"]]: tokens for entry in entries if (tokens := _context_tokens(entry))},
    )


def full_name(model: str) -> str:
    """Ollama's one spelling for each model."""
    name = _DEFAULT_NAMESPACE.sub("", _as_queue_key(model.lower()))
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _spellings(name: str) -> tuple[str, str]:
    """Another backend may know the model by another of its names, and an Ollama adds a tag to any name."""
    return _as_queue_key(name), full_name(name)


def _context_tokens(entry: Json) -> int | None:
    stated = entry.get("max_model_len") or entry.get("context_length") or section(entry, "meta").get("n_ctx")
    return positive_count(stated)


def _as_queue_key(name: str) -> str:
    """A space separates a model queue's model from its options."""
    return name.replace(" ", "_")


def _aliases(entry: Json) -> list[str]:
    aliases = entry.get("aliases")
    return [each for each in aliases if each and isinstance(each, str)] if isinstance(aliases, list) else []


def _text(entry: object, key: str) -> str:
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, str) else ""
