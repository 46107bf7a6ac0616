"""The fields of a body that only we may set."""

import json
import re

from sidecar.protocols.reading import Json, section
from sidecar.protocols.splitting import TRANSFER_FIELD

# The first jumps the engine's queue; the second makes it read another request's cache.
_FIELDS = ("priority", TRANSFER_FIELD)
_EXTRA_ARGUMENTS = "vllm_xargs"  # vLLM looks for the second in here too
_NAME = re.compile(
    b"|".join(
        b'"%b"' % b"".join(rb"(?:%c|\\u00%02x)" % (letter, letter) for letter in field.encode())
        for field in _FIELDS
    ),
    re.IGNORECASE,
)


class CannotClean(Exception):
    """The message is for the client."""


def has_reserved(fields: Json) -> bool:
    return "priority" in fields or has_transfer(fields)


def has_transfer(fields: Json) -> bool:
    return TRANSFER_FIELD in fields or TRANSFER_FIELD in section(fields, _EXTRA_ARGUMENTS)


def with_only(ours: Json, fields: Json) -> Json:
    if TRANSFER_FIELD in (extra := section(fields, _EXTRA_ARGUMENTS)):
        fields = fields | {_EXTRA_ARGUMENTS: {key: extra[key] for key in extra if key != TRANSFER_FIELD}}
    return {key: value for key, value in fields.items() if key in ours or key not in _FIELDS} | ours


def cleaned(plain: bytes, ours: Json) -> bytes:
    """Reads it as the engines do, who accept NaN and UTF-16. Raises CannotClean."""
    try:
        fields = read_leniently(plain)
        if isinstance(fields, dict) and (ours or has_reserved(fields)):
            return compact(with_only(ours, fields))
    except (ValueError, RecursionError):
        require_no_names(plain, "is not valid JSON")
    return plain


def require_no_names(unread: bytes, why_unread: str) -> None:
    if _NAME.search(unread.replace(b"\0", b"")):
        raise CannotClean(f"a body that {why_unread} may not name {' or '.join(_FIELDS)}")


def read_leniently(plain: bytes) -> object:
    try:
        return json.loads(plain)
    except UnicodeDecodeError:
        return json.loads(plain.decode(errors="replace"))


def compact(fields: Json) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()
