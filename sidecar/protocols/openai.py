"""OpenAI's chat, completions and embeddings."""

import re

from sidecar.protocols.base import Codec, Ending, Usage, last_count, last_number
from sidecar.protocols.continuation import Continuation, Piece, decode_event, encode_event, text_of
from sidecar.protocols.reading import Json, section

_CAPPED = re.compile(rb'"finish_reason": ?"length"')
_FINISHED = re.compile(rb'^data: ?\[DONE\]|"finish_reason": ?"[^"]', re.MULTILINE)
_ERROR = re.compile(rb'^(?:data: ?\{ ?"(?:error"|object": ?"error")|error:)', re.MULTILINE)


class OpenAI(Codec):
    name = "openai"
    generating_paths = (
        "/v1/chat/completions /chat/completions /v/chat/completions /v1/completions /v/completions"
    )
    pooling_paths = """
        /v1/embeddings /v/embeddings /v1/rerank /v/rerank /v1/reranking /v/reranking /v1/score /score
        /v2/embed /v2/rerank /v1/classify /classify /pooling /encode
    """
    cheap_paths = """
        /v1/chat/completions/input_tokens /chat/completions/input_tokens /v1/chat/completions/control
        /v1/chat/completions/render /v1/chat/completions/derender
        /v1/completions/render /v1/completions/derender
    """
    limit_fields: tuple[str, ...] = ("max_tokens", "max_completion_tokens", "n_predict")
    envelope_frames = 2

    def has_an_effect(self, body: Json) -> bool:
        return bool(body.get("store"))

    def is_preamble(self, event: Json) -> bool:
        return "prompt_progress" in event or only_names_role(event)

    def continuation(self, path: str) -> Continuation | None:
        return OpenAIContinuation() if path in ("/v1/chat/completions", "/chat/completions") else None

    def usage(self, sample: bytes) -> Usage:
        # Ollama's completions carry a usage of zeros in every chunk.
        usage = Usage(last_count(sample, b'"prompt_tokens"') or None, capped=bool(_CAPPED.search(sample)))
        if usage.prompt_tokens:
            usage.output_tokens = last_count(sample, b'"completion_tokens"')
        elif input_tokens := last_count(sample, b'"input_tokens"'):  # audio, images and Cohere's routes
            usage.prompt_tokens, usage.output_tokens = input_tokens, last_count(sample, b'"output_tokens"')
        # A rerank states only a total.
        if usage.output_tokens is None and (total := last_count(sample, b'"total_tokens"')):
            usage.prompt_tokens = usage.prompt_tokens or total
            usage.output_tokens = max(total - usage.prompt_tokens, 0)
        return with_timings(usage, sample)

    def ending(self, last_frames: bytes) -> Ending:
        if _ERROR.search(last_frames):
            return Ending.ERROR
        return Ending.COMPLETE if _FINISHED.search(last_frames) else Ending.MISSING

    def error(self, status: int, message: str) -> Json:
        kind = {429: "rate_limit_error", 401: "authentication_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def with_timings(usage: Usage, sample: bytes) -> Usage:
    """Fills the gaps from the `timings` that llama.cpp adds, even to a stream that asked for no usage."""
    evaluated = last_count(sample, b'"prompt_n"')
    if evaluated is not None:
        usage.of_one_answer = True
        usage.prompt_tokens = usage.prompt_tokens or evaluated + (last_count(sample, b'"cache_n"') or 0)
        usage.output_tokens = usage.output_tokens or last_count(sample, b'"predicted_n"')
        usage.prefill_s = last_number(sample, b'"prompt_ms"', 1e-3)
        usage.decode_s = last_number(sample, b'"predicted_ms"', 1e-3)
    return usage


class OpenAIContinuation(Continuation):
    _FRAME = re.compile(rb".*?\n\r?\n|.+", re.DOTALL)
    _DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
    _THINKING_FIELDS = ("reasoning_content", "reasoning")

    def __init__(self) -> None:
        super().__init__()
        self._envelope: Json = {}  # of the first attempt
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
