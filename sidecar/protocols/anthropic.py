"""Anthropic's Messages API."""

import re

from sidecar.protocols.base import Codec, Ending, Usage, last_count, sse_frame
from sidecar.protocols.continuations.anthropic import MessagesContinuation
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.reading import Json

_CAPPED = re.compile(rb'"stop_reason": ?"max_tokens"')
_FINISHED = re.compile(rb'"type": ?"message_stop"')
_ERROR = re.compile(rb'^(?:event: ?error|data: ?\{ ?"error")', re.MULTILINE)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Anthropic(Codec):
    name = "anthropic"
    generating_paths = "/v1/messages /v/messages"
    cheap_paths = "/v1/messages/count_tokens /v/messages/count_tokens /v1/messages/render"
    other_paths = re.compile("/v1/messages")
    limit_fields = ("max_tokens",)
    envelope_frames = 5

    def has_an_effect(self, body: Json) -> bool:
        """The server may itself run a tool that has a type of its own."""
        tools = listed if isinstance(listed := body.get("tools"), list) else ()
        return bool(body.get("mcp_servers")) or any(
            isinstance(tool, dict) and tool.get("type") not in (None, "custom") for tool in tools
        )

    def is_preamble(self, event: Json) -> bool:
        return event.get("type") in ("message_start", "ping")

    def continuation(self, path: str) -> Continuation | None:
        return MessagesContinuation() if path == "/v1/messages" else None

    def empty_event(self, path: str, model: str) -> bytes | None:
        return sse_frame({"type": "ping"}, "ping")

    def usage(self, sample: bytes) -> Usage:
        prompt_tokens = last_count(sample, b'"input_tokens"')
        if prompt_tokens is not None:
            prompt_tokens += last_count(sample, b'"cache_read_input_tokens"') or 0
            prompt_tokens += last_count(sample, b'"cache_creation_input_tokens"') or 0
        # A stream opens with a count of 0, which says nothing about one that was cut short.
        output_tokens = last_count(sample, b'"output_tokens"') or None
        return Usage(prompt_tokens, output_tokens, capped=bool(_CAPPED.search(sample)))

    def ending(self, last_frames: bytes) -> Ending:
        if _ERROR.search(last_frames):
            return Ending.ERROR
        return Ending.COMPLETE if _FINISHED.search(last_frames) else Ending.MISSING

    def error(self, status: int, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_frame(self, status: int, message: str) -> bytes:
        return sse_frame(self.error(status, message), "error")
