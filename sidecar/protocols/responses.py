"""OpenAI's Responses API."""

import re

from sidecar.protocols.base import Ending, Usage, last_count, sse_frame
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.continuations.responses import ResponsesContinuation
from sidecar.protocols.openai import OpenAI
from sidecar.protocols.reading import Json

_CAPPED = re.compile(rb'"reason": ?"max_output_tokens"')
_FINISHED = re.compile(rb'"type": ?"response\.(?:completed|incomplete)"')
_UNFINISHED = re.compile(rb'"status": ?"queued"|"background": ?true')
_ID = re.compile(rb'"id": ?"(resp[\w.:=-]{1,250})"')
_ERROR = re.compile(rb'"type": ?"(?:response\.failed|error)"|^data: ?\{ ?"error"', re.MULTILINE)


class Responses(OpenAI):
    name = "responses"
    generating_paths = "/v1/responses /responses /v/responses"
    cheap_paths = "/v1/responses/input_tokens /responses/input_tokens /v1/responses/render"
    limit_fields = ("max_output_tokens",)
    envelope_frames = 8

    def has_an_effect(self, body: Json) -> bool:
        """The server stores a response unless it is told not to, and may run this API's tools itself."""
        return body.get("store") is not False or any(map(body.get, ("tools", "background", "conversation")))

    def reply_id(self, sample: bytes) -> str | None:
        return match[1].decode() if (match := _ID.search(sample)) else None

    def is_preamble(self, event: Json) -> bool:
        return event.get("type") in ("response.created", "response.queued", "response.in_progress")

    def continuation(self, path: str) -> Continuation | None:
        return ResponsesContinuation() if path in ("/v1/responses", "/responses") else None

    def empty_event(self, path: str, model: str) -> bytes | None:
        return sse_frame({"type": "keepalive"}, "keepalive")

    def usage(self, sample: bytes) -> Usage:
        return Usage(
            last_count(sample, b'"input_tokens"'),
            last_count(sample, b'"output_tokens"'),
            capped=bool(_CAPPED.search(sample)),
            still_running=bool(_UNFINISHED.search(sample)) and not _FINISHED.search(sample),
        )

    def ending(self, last_frames: bytes) -> Ending:
        if _FINISHED.search(last_frames):
            return Ending.COMPLETE
        return Ending.ERROR if _ERROR.search(last_frames) else Ending.MISSING

    def error_frame(self, status: int, message: str) -> bytes:
        # The API documents the flat fields; the official client raises only for the nested ones.
        nested = self.error(status, message)
        event = {"type": "error", "code": nested["error"]["type"], "message": message, "param": None}
        return sse_frame(event | nested, "error")
