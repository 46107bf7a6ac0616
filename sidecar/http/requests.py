"""Turns a client's bytes into request heads and body pieces. No I/O."""

from typing import Protocol
from urllib.parse import unquote

import httptools

from sidecar.http.messages import Headers, HttpError, RequestHead, encode_head

_PER_HEADER_BYTES = len(b": \r\n")


class RequestEvents(Protocol):
    def on_head(self, head: RequestHead, *, http11: bool, keep_alive: bool) -> None: ...
    def on_piece(self, data: bytes) -> None: ...
    def on_end(self) -> None: ...


class RequestParser:
    """Adds to httptools: a bound on the head, the checks that it leaves out, and declining `Upgrade`."""

    def __init__(self, events: RequestEvents, max_head_bytes: int) -> None:
        self.in_head = False
        self.target = b""
        self._events = events
        self._max_head_bytes = max_head_bytes
        self._parser: httptools.HttpRequestParser | None = None
        self._headers: Headers = []
        self._fed_bytes = 0  # in the latest call
        # httptools holds an unfinished header or trailer where we cannot see it, so we count what
        # was fed since the last event.
        self._silent_bytes = 0
        self._replay = self._declined_upgrade = b""

    def feed(self, data: bytes) -> None:
        """Raises HttpError; nothing more may be fed after that."""
        self._fed_bytes = len(data)
        self._silent_bytes += self._fed_bytes
        while data:
            data = self._parse(data)
        if self._silent_bytes > self._max_head_bytes:
            raise self._too_large()

    def rest(self) -> None:
        """Between two requests: lets go of httptools until more is fed."""
        if not self.in_head:
            self._parser, self._headers = None, []

    def close(self) -> None:
        """httptools holds our methods, and that cycle would outlast the connection."""
        self._parser = None

    def _parse(self, data: bytes) -> bytes:
        self._parser = self._parser or httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # httptools skips the body of a request that offers an upgrade, as Java's client does
            # with every POST. We decline by reading the request again without the offer.
            self._parser = None
            replay, self._replay = self._replay, b""
            offset: int = upgrade.args[0]
            return replay + data[offset:]
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None
        except httptools.HttpParserError as error:
            raise HttpError(400, f"malformed HTTP request: {error}") from None
        return b""

    def _too_large(self) -> HttpError:
        return HttpError(431, f"request headers are larger than {self._max_head_bytes} bytes")

    def _check_size(self) -> None:
        header_bytes = sum(len(name) + len(value) + _PER_HEADER_BYTES for name, value in self._headers)
        if len(self.target) + header_bytes > self._max_head_bytes:
            raise self._too_large()

    def on_message_begin(self) -> None:
        self.in_head = True
        self.target = b""
        self._headers = []

    def on_url(self, piece: bytes) -> None:
        self.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_head:  # trailers are dropped
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if self._silent_bytes + self._fed_bytes > self._max_head_bytes:  # else it cannot be too large
            self._check_size()
        parser = self._parser
        assert parser
        method, version = parser.get_method(), parser.get_http_version()
        if method == b"CONNECT" or version not in ("1.1", "1.0"):
            raise HttpError(400, "only plain HTTP/1.1 and HTTP/1.0 requests are served")
        if parser.should_upgrade():
            kept = [header for header in self._headers if header[0].lower() != b"upgrade"]
            self._declined_upgrade = b",".join(
                value for name, value in self._headers if name.lower() == b"upgrade"
            )
            self._replay = encode_head(b"%b %b HTTP/%b" % (method, self.target, version.encode()), kept)
            return
        head = self._head(method, http11=(http11 := version == "1.1"))
        self.in_head = False
        self._silent_bytes = 0
        self._events.on_head(head, http11=http11, keep_alive=parser.should_keep_alive())

    def on_body(self, data: bytes) -> None:
        self._silent_bytes = 0
        self._events.on_piece(data)

    def on_message_complete(self) -> None:
        if not self._replay:
            self._silent_bytes = 0
            self._events.on_end()

    def _head(self, method: bytes, *, http11: bool) -> RequestHead:
        headers = self._headers
        fields = {name.lower(): value for name, value in headers}
        if len(fields) < len(headers):
            names = [name.lower() for name, _ in headers]
            if names.count(b"host") > 1 or names.count(b"transfer-encoding") > 1:
                raise HttpError(400, "malformed HTTP request: repeated Host or Transfer-Encoding header")
        if http11 and b"host" not in fields:
            raise HttpError(400, "malformed HTTP request: no Host header")
        coding = fields.get(b"transfer-encoding")
        if coding is not None and (coding.strip().lower() != b"chunked" or not http11):
            raise HttpError(400, "malformed HTTP request: the only Transfer-Encoding is HTTP/1.1's chunked")
        if self._declined_upgrade:
            fields[b"upgrade"], self._declined_upgrade = self._declined_upgrade, b""
        if not (target := self.target).startswith(b"/"):
            target = _origin_form(target)
        return RequestHead(headers, fields, method, target, path_of(target))


def path_of(target: bytes) -> str:
    path = target.partition(b"?")[0].decode("utf-8", "replace")
    return unquote(path) if "%" in path else path


def _origin_form(target: bytes) -> bytes:
    """Drops the scheme and host that a client sends when it takes us for a forward proxy."""
    if target == b"*":
        return target
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserInvalidURLError:
        raise HttpError(400, "malformed HTTP request: invalid target") from None
    return (url.path or b"/") + (b"?" + url.query if url.query else b"")
