"""Resuming Ollama's native chat."""

from sidecar.protocols.continuation import Continuation, Piece, text_of
from sidecar.protocols.events import decode_event, encode_event
from sidecar.protocols.reading import Json, section


class OllamaContinuation(Continuation):
    _latest: Json

    def closing(self, last_frames: bytes) -> bytes:
        if self.finished:
            return b""
        ending = {"message": {"role": "assistant", "content": ""}, "done": True, "done_reason": "length"}
        return self._encode(self._latest | ending | {"eval_count": self.tokens})

    def _delta(self, event: Json) -> Json:
        return section(event, "message")

    def _split(self, frames: bytes) -> list[bytes]:
        return frames.splitlines(keepends=True)

    def _decode(self, frame: bytes) -> Json | None:
        return decode_event(frame)

    def _encode(self, event: Json) -> bytes:
        return encode_event(event) + b"\n"

    def _piece(self, event: Json) -> Piece:
        self._latest, message = event, self._delta(event)
        text, thinking = text_of(message, "content"), text_of(message, "thinking")
        return Piece(
            text, thinking, bool(event.get("done")), bool(message.get("tool_calls")), "error" in event
        )

    def _mend(self, event: Json) -> bool:
        self._move_tokens(event, "prompt_eval_count", "eval_count")
        for field in ("eval_duration", "total_duration"):
            if isinstance(event.get(field), int):
                event[field] += round(self.earlier_decode_s * 1e9)
        return True

    def _thinking_field(self) -> str:
        return "thinking"

    def _with_limit_lowered(self, body: Json) -> Json:
        return body | {"options": self._lowered(section(body, "options"), ("num_predict",))}
