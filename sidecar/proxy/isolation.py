"""With keys, edits a request's body so that it reaches neither other tenants nor the engine's controls."""

import functools
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from sidecar.http.messages import HttpError
from sidecar.protocols import Json, codec_of
from sidecar.protocols.blocks import SALT_FIELD
from sidecar.protocols.objects import keeps_metadata
from sidecar.protocols.parsing import MAX_FIELDS
from sidecar.protocols.reading import section
from sidecar.protocols.reserved import compact, read_leniently

_MAX_SALT_CHARS = 1024
OWNER_FIELD = "headway_owner"  # in a stored object's `metadata`
# `keep_alive` unloads or pins a model. SGLang aborts every request whose id begins with a departed client's
# `rid`. `request_id` picks the id of a stored response, and `session_params` continues anyone's session.
_ADMIN_FIELDS = frozenset({"keep_alive", "rid", "request_id", "session_params"})
_PROMPT_FIELDS = frozenset(
    {"messages", "input", "content_parts", "query", "queries", "documents", "items"}
    | {"text_1", "text_2", "data_1", "data_2"}
)
MAX_NAME_CHARS = 128  # of a tenant, whether a header or the body names it


@functools.lru_cache(maxsize=1024)
def digest(*names: str) -> str:
    """Stands for the names where a backend sees them, the same on every replica."""
    return hashlib.sha256(repr(names).encode()).hexdigest()[:32]


def named_user(fields: Json) -> str:
    user = fields.get("user") or section(fields, "metadata").get("user_id")
    return user[:MAX_NAME_CHARS] if isinstance(user, str) else ""


def cache_salt(cache_scope: str, fields: Json) -> str:
    """A client's own salt divides its scope further."""
    own = fields.get(SALT_FIELD)
    return digest(cache_scope, own[:_MAX_SALT_CHARS]) if isinstance(own, str) else cache_scope


class Isolation(NamedTuple):
    """Plain data, since a large body is edited in another process."""

    path: str
    admin: bool
    takes_json: bool
    owner: str
    cache_scope: str
    scope_by_user: bool  # a delegate names its person in the body

    def edited(self, plain: bytes, fields: Json) -> bytes | None:
        """None if it may go as it is. `fields` is empty if it could not be read. Raises HttpError."""
        if not self.admin:
            self._check(plain, fields)
        stamps = bool(fields) and keeps_metadata(self.path, fields)
        if not (stamps or self._forbidden(fields) or any(_media_with_ids(fields))):
            return None
        try:
            exact = read_leniently(plain)  # orjson rounds large integers
            assert isinstance(exact, dict)
            for name in self._forbidden(exact):
                del exact[name]
            user = named_user(exact) if self.scope_by_user else ""
            for part in _media_with_ids(exact):  # vLLM hands a cached image to whoever names its id
                part["uuid"] = digest(self.cache_scope, user, str(part["uuid"])[:_MAX_SALT_CHARS])
            if stamps and isinstance(exact.get("metadata") or {}, dict):
                exact["metadata"] = section(exact, "metadata") | {OWNER_FIELD: self.owner}
            return compact(exact)
        except (ValueError, RecursionError):
            raise HttpError(400, "the body is not valid JSON, or is nested too deeply") from None

    def _check(self, plain: bytes, fields: Json) -> None:
        """Engines read more than we do, such as JSON with text after it, which would escape every edit."""
        if self.takes_json and not fields and plain.strip() != b"{}":
            raise HttpError(400, "the body must be one JSON object in UTF-8, with no NaN or Infinity")
        if len(fields) > MAX_FIELDS:
            raise HttpError(400, f"the body has more than {MAX_FIELDS} fields")
        if "mm_hashes" in section(fields, "features"):
            raise HttpError(403, "naming cached media by its hash needs the key of an admin tenant")
        if codec_of(self.path).only_unloads(fields):
            raise HttpError(403, "unloading a model needs the key of an admin tenant")

    def _forbidden(self, fields: Json) -> list[str]:
        """Ollama matches names in any case."""
        return [] if self.admin else [name for name in fields if name.casefold() in _ADMIN_FIELDS]


def _media_with_ids(fields: Json) -> Iterator[Json]:
    pending = [fields[name] for name in _PROMPT_FIELDS.intersection(fields)]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            pending += (value.get("content"), value.get("output"))
            if value.get("uuid") is not None:
                yield value
