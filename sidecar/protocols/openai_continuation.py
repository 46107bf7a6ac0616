"""Resuming OpenAI's chat completions."""

import re

from sidecar.protocols.continuation import Continuation, Piece, text_of
from sidecar.protocols.events import decode_event, encode_event
from sidecar.protocols.reading import Json, section


class OpenAIContinuation(Continuation):
    _FRAME = re.compile(rb".*?\n\r?\n|.+", re.DOTALL)
    _DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
    _THINKING_FIELDS = ("reasoning_content", "reasoning")

    def __init__(self) -> None:
        super().__init__()
        self._envelope: Json = {}  # of the first leg
        self._thinks_in = self._THINKING_FIELDS[0]

    def closing(self, last_frames: bytes) -> bytes:
        done = b"" if self._DONE.search(last_frames) else b"data: [DONE]\n\n"
        choice = {"index": 0, "delta": {}, "finish_reason": "length"}
        return done if self.finished else self._encode(self._envelope | {"choices": [choice]}) + done

    def _delta(self, event: Json) -> Json:
        return section(_first_choice(event), "delta")

    def _split(self, frames: bytes) -> list[bytes]:
        return [frame for frame in self._FRAME.findall(frames) if not frame.startswith(b":")]

    def _decode(self, frame: bytes) -> Json | None:
        return decode_event(frame.removeprefix(b"data:"))

    def _encode(self, event: Json) -> bytes:
        return b"data: " + encode_event(event) + b"\n\n"

    def _piece(self, event: Json) -> Piece:
        if not self._envelope.get("id"):
            self._envelope = {key: event[key] for key in ("id", "object", "created", "model") if key in event}
        choice = _first_choice(event)
        delta = section(choice, "delta")
        self._thinks_in = next(
            (field for field in self._THINKING_FIELDS if delta.get(field)), self._thinks_in
        )
        text, thinking = text_of(delta, "content"), text_of(delta, self._thinks_in)
        ends, calls_tool = bool(choice.get("finish_reason")), bool(delta.get("tool_calls"))
        return Piece(text, thinking, ends, calls_tool, "error" in event)

    def _mend(self, event: Json) -> bool:
        event.update({key: value for key, value in self._envelope.items() if key in event})
        usage, timings = section(event, "usage"), section(event, "timings")
        self._move_tokens(usage, "prompt_tokens", "completion_tokens")
        details, prompt_tokens = section(usage, "prompt_tokens_details"), usage.get("prompt_tokens", 0)
        if isinstance(details.get("cached_tokens"), int) and isinstance(prompt_tokens, int):
            details["cached_tokens"] = min(details["cached_tokens"], prompt_tokens)
        self._mend_timings(timings)
        return not only_names_role(event) or bool(usage)

    def _mend_timings(self, timings: Json) -> None:
        """llama.cpp's own counts, which split the prompt into cached and evaluated tokens."""
        if not all(
            isinstance(timings.get(key), int | float)
            for key in ("cache_n", "prompt_n", "predicted_n", "predicted_ms")
        ):
            return
        prompt_tokens = max(timings["cache_n"] + timings["prompt_n"] - self.earlier_tokens, 0)
        timings["cache_n"] = min(timings["cache_n"], prompt_tokens)
        timings["prompt_n"] = prompt_tokens - timings["cache_n"]
        timings["predicted_n"] += self.earlier_tokens
        timings["predicted_ms"] += self.earlier_decode_s * 1000

    def _thinking_field(self) -> str:
        return self._thinks_in

    def _with_limit_lowered(self, body: Json) -> Json:
        return self._lowered(body, ("max_tokens", "max_completion_tokens", "n_predict"))


def only_names_role(event: Json) -> bool:
    choice = _first_choice(event)
    delta = section(choice, "delta")
    adds = choice.get("finish_reason") or any(value for key, value in delta.items() if key != "role")
    return "role" in delta and not adds


def _first_choice(event: Json) -> Json:
    choices = event.get("choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
