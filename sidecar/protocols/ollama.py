"""Ollama's native chat, generate and embed."""

import re

import orjson

from sidecar.protocols.base import Codec, Ending, Usage, Work, last_count, last_number
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.continuations.ollama import GenerateContinuation, OllamaChatContinuation
from sidecar.protocols.reading import Json, section

RUNNER_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")
_CAPPED = re.compile(rb'"done_reason": ?"length"|"done": ?false\}\s*\Z')
_DONE = re.compile(rb'"done": ?(true|false)')
_ERROR = re.compile(rb'^\{ ?"error"', re.MULTILINE)
_ZERO_DURATION = re.compile(r"0+(?:\.0*)?[a-z]*")


class Ollama(Codec):
    name = "ollama"
    generating_paths = "/api/chat /api/generate"
    pooling_paths = "/api/embed /api/embeddings"
    cheap_paths = "/api/show"
    other_paths = re.compile(r"/api/(?!v\d)")  # other servers put OpenAI's API under /api/v1
    limit_fields = ("num_predict",)
    envelope_frames = 1
    max_unload_bytes = 256

    def read(self, body: Json) -> Work:
        work = super().read(body)
        if work.prompt.model and not work.prompt.turns:  # such a request only loads the model
            work.answers = 0
        if options := section(body, "options"):
            chosen = {
                key: options[key] for key in RUNNER_OPTIONS if isinstance(options.get(key), int | float)
            }
            work.runner_options = orjson.dumps(chosen).decode() if chosen else ""
        return work

    def only_unloads(self, body: Json) -> bool:
        """An unload: no prompt, and a `keep_alive` of zero."""
        if body.get("prompt") or body.get("messages") or body.get("input"):
            return False
        keep_alive = body.get("keep_alive")
        return bool(_ZERO_DURATION.fullmatch(keep_alive)) if isinstance(keep_alive, str) else keep_alive == 0

    def streams(self, body: Json) -> bool:
        return self.generates and body.get("stream") is not False

    def continuation(self, path: str) -> Continuation | None:
        if path == "/api/chat":
            return OllamaChatContinuation()
        return GenerateContinuation() if path == "/api/generate" else None

    def answers_in_sse(self, body: Json) -> bool:
        return False

    def empty_event(self, path: str, model: str) -> bytes | None:
        nothing = (
            {"message": {"role": "assistant", "content": ""}} if path == "/api/chat" else {"response": ""}
        )
        return orjson.dumps({"model": model, **nothing, "done": False}) + b"\n"

    def usage(self, sample: bytes) -> Usage:
        return Usage(
            last_count(sample, b'"prompt_eval_count"'),
            last_count(sample, b'"eval_count"'),
            capped=bool(_CAPPED.search(sample)),
            prefill_s=last_number(sample, b'"prompt_eval_duration"', 1e-9),
            decode_s=last_number(sample, b'"eval_duration"', 1e-9),
            load_s=last_number(sample, b'"load_duration"', 1e-9),
        )

    def ending(self, last_frames: bytes) -> Ending:
        if _DONE.findall(last_frames)[-1:] == [b"true"]:  # an earlier one may be a tool's argument
            return Ending.COMPLETE
        # Ollama ends an answer that repeats itself with neither `done` nor an error. That is its
        # own doing, not a fault, so it passes as it is; when its runner dies it says so.
        return Ending.ERROR if _ERROR.search(last_frames) else Ending.UNMARKED

    def error(self, status: int, message: str) -> Json:
        return {"error": message}

    def error_frame(self, status: int, message: str) -> bytes:
        return orjson.dumps(self.error(status, message)) + b"\n"
