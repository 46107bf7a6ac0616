"""OpenAI's chat, completions and embeddings."""

import re

from sidecar.protocols.base import Codec, Ending, Usage, last_count, last_number, sse_frame
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.continuations.openai import ChatContinuation, CompletionContinuation, only_names_role
from sidecar.protocols.reading import Json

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
        if path in ("/v1/chat/completions", "/chat/completions"):
            return ChatContinuation()
        return CompletionContinuation() if path == "/v1/completions" else None

    def empty_event(self, path: str, model: str) -> bytes | None:
        if not path.endswith("/chat/completions"):
            return None
        choice = {"index": 0, "delta": {}, "finish_reason": None}
        return sse_frame(
            {"id": "", "object": "chat.completion.chunk", "created": 0, "model": model, "choices": [choice]}
        )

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
