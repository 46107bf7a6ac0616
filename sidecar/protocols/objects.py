"""Objects that a backend keeps under an id, such as stored responses, and the requests that name them."""

import re
from typing import NamedTuple
from urllib.parse import quote

from sidecar.protocols.reading import Json
from sidecar.protocols.routes import STEERING_PATH

RUNNING = "running"  # answers that can be steered, but not fetched
_WITH_METADATA = ("responses", "conversations", "batches", "vector_stores")
_COLLECTIONS = (*_WITH_METADATA, "files", "uploads", "videos")
_PATH = re.compile(rf"(?:/v1|/v)?/({'|'.join(_COLLECTIONS)})(?:/([^/]+)(/.*)?)?")
_VERBS = frozenset({"render", "input_tokens", "compact", "edits", "extensions", "sync"})  # in place of an id
_FIELDS = {"previous_response_id": "responses", "conversation": "conversations", "input_file_id": "files"}


class Reference(NamedTuple):
    id: str
    collection: str

    @property
    def key(self) -> str:
        return f"{self.collection}/{self.id}"

    @property
    def target(self) -> bytes:
        return f"/v1/{self.collection}/{quote(self.id, safe='')}".encode()


def references(method: bytes, path: str, body: Json) -> list[Reference]:
    if path == STEERING_PATH:
        return [Reference(str(body.get("id")), RUNNING)]
    if not (match := _PATH.fullmatch(path)):
        return []
    named = [(_id_in(body.get(field)), collection) for field, collection in _FIELDS.items()]
    if not (method == b"POST" and match[2] in _VERBS and not match[3]):
        named.insert(0, (match[2], match[1]))
    return [Reference(name, collection) for name, collection in named if name and isinstance(name, str)]


def made_in(path: str, body: Json) -> str | None:
    """The collection in which a later request may name the id in the reply to this POST."""
    steerable = path.endswith("/chat/completions") and body.get("reasoning_control") is True
    return RUNNING if steerable else _collection_at(path)


def keeps_metadata(path: str, body: Json) -> bool:
    """Whether the backend stores this POST's `metadata` with the object that it makes."""
    return _collection_at(path) in _WITH_METADATA and body.get("store") is not False


def _id_in(value: object) -> object:
    return str(value.get("id")) if isinstance(value, dict) else value


def _collection_at(path: str) -> str | None:
    return match[1] if (match := _PATH.fullmatch(path)) and not match[2] else None
