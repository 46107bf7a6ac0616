"""Takes our own keys out of a request before it is passed on, wherever the client has put them."""

import base64
import contextlib
import functools
import hashlib
import re
from collections.abc import Set
from urllib.parse import unquote_to_bytes

from sidecar.http.messages import RequestHead

_KEY_HEADERS = frozenset({b"authorization", b"x-api-key"})
_WORD = re.compile(rb"""[^\s,;&?"']+""")


class Credentials:
    """Only the keys' hashes may be known, so each word of a value is hashed to see whether it is one."""

    def __init__(self, digests: Set[bytes]) -> None:
        self._digests = digests
        self._holds_one = functools.lru_cache(maxsize=256)(self._search)  # most values come every time

    def strip(self, head: RequestHead) -> None:
        """`head.fields`, which only we read, keeps them."""
        head.headers = [
            header
            for header in head.headers
            if header[0].lower() not in _KEY_HEADERS and not self._holds_one(header[1])
        ]
        path, _, query = head.target.partition(b"?")
        pairs = query.split(b"&")
        if query and (kept := [pair for pair in pairs if not self._holds_one(pair)]) != pairs:
            head.target = path + (b"?" + b"&".join(kept) if kept else b"")

    def _search(self, value: bytes) -> bool:
        forms = {value, unquote_to_bytes(value), unquote_to_bytes(value.replace(b"+", b" "))}
        if value[:6].lower() == b"basic ":
            with contextlib.suppress(ValueError):
                forms.update(base64.b64decode(value[6:]).split(b":", 1))
        words = {word.strip() for form in forms for word in (form, *_WORD.findall(form))}
        words |= {word.partition(mark)[2] for word in words for mark in (b"=", b" ")}  # a cookie; a scheme
        return any(hashlib.sha256(word).digest() in self._digests for word in words)
