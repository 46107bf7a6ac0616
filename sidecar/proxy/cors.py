"""Lets a page read our own refusals, if a backend would let it read an answer."""

import asyncio
import contextlib
import math
import time

from policies.bounded import Recent
from sidecar.fleet.fleet import Fleet
from sidecar.http.messages import Headers, HttpError, RequestHead, ResponseHead
from sidecar.http.upstream import UpstreamError
from sidecar.proxy.unqueued.answer import Answer

_FRESH_S, _PATIENCE_S = 60.0, 1.0
_MAX_ORIGIN_BYTES = 512
_ALLOWING = (b"access-control-allow-origin", b"access-control-allow-credentials")
_EXPOSED = (b"Access-Control-Expose-Headers", b"Retry-After, X-Request-Id")


class Cors:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._verdicts: Recent[bytes, tuple[Headers, float]] = Recent()

    def headers(self, head: RequestHead) -> Headers:
        """As a backend last answered a preflight from this request's origin."""
        return self._verdicts.get(head.fields.get(b"origin", b""), ([], 0.0))[0]

    async def fresh_headers(self, head: RequestHead) -> Headers:
        await self.refresh(head)
        return self.headers(head)

    def note(self, head: RequestHead, preflight: ResponseHead) -> None:
        origin = head.fields.get(b"origin", b"")
        if 0 < len(origin) <= _MAX_ORIGIN_BYTES:
            allowing = [header for header in preflight.headers if header[0].lower() in _ALLOWING]
            headers = [*allowing, _EXPOSED, (b"Vary", b"Origin")] if allowing else []
            self._verdicts[origin] = headers, time.monotonic()

    async def refresh(self, head: RequestHead) -> None:
        """A browser keeps a preflight's answer for hours, so we may never have seen one."""
        origin = head.fields.get(b"origin")
        if not origin or time.monotonic() < self._verdicts.get(origin, ([], -math.inf))[1] + _FRESH_S:
            return
        headers = [(b"Origin", origin), (b"Access-Control-Request-Method", head.method)]
        with contextlib.suppress(HttpError, UpstreamError, TimeoutError):
            answer = Answer(self._fleet.by_preference()[0])
            async with asyncio.timeout(_PATIENCE_S):
                await answer.backend.request(b"OPTIONS", b"/v1/chat/completions", headers, b"", answer)
            assert answer.head
            self.note(head, answer.head)
