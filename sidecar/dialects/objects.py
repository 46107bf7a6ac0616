"""Objects that a backend keeps under an id, such as stored responses, and the requests that name them."""

import re
from typing import NamedTuple
from urllib.parse import quote

from sidecar.dialects.reading import Json, section
from sidecar.dialects.routes import STEERING_PATH

_WITH_METADATA = ("responses", "conversations", "batches", "vector_stores")
_COLLECTIONS = (*_WITH_METADATA, "files", "uploads", "videos")
_PATH = re.compile(rf"(?:/v1|/v)?/({'|'.join(_COLLECTIONS)})(?:/([^/]+)(/.*)?)?")
_VERBS = frozenset({"render", "input_tokens", "compact", "edits", "extensions", "sync"})  # in place of an id
_FIELDS = {"previous_response_id": "responses", "conversation": "conversations", "input_file_id": "files"}


class Reference(NamedTuple):
    id: str
    collection: str | None  # None for a running answer, which cannot be fetched

    @property
    def target(self) -> bytes:
        return f"/v1/{self.collection}/{quote(self.id, safe='')}".encode()


def references(method: bytes, path: str, body: Json) -> list[Reference]:
    if path == STEERING_PATH:
        return [Reference(str(body.get("id")), None)]
    if not (match := _PATH.fullmatch(path)):
        return []
    named = [(section(body, field).get("id") or body.get(field), _FIELDS[field]) for field in _FIELDS]
    if not (method == b"POST" and match[2] in _VERBS and not match[3]):
        named.insert(0, (match[2], match[1]))
    return [Reference(name, collection) for name, collection in named if name and isinstance(name, str)]


def makes_an_object(path: str, body: Json) -> bool:
    """Whether a later request may name the id in the reply to this POST."""
    return body.get("reasoning_control") is True or _collection_at(path) is not None


def keeps_metadata(path: str, body: Json) -> bool:
    """Whether the backend stores this POST's `metadata` with the object that it makes."""
    return _collection_at(path) in _WITH_METADATA and body.get("store") is not False


def _collection_at(path: str) -> str | None:
    return match[1] if (match := _PATH.fullmatch(path)) and not match[2] else None
