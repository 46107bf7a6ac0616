"""Ollama's native chat and generate."""

import abc
from datetime import UTC, datetime

import orjson

from sidecar.tools.demo.replies.base import Json, Reply


class _Ollama(Reply):
    stream_type = "application/x-ndjson"
    streams_by_default = True

    @abc.abstractmethod
    def _content(self, text: str) -> Json: ...

    def whole(self) -> Json:
        return self._frame(self._answer.text) | self._ending()

    def token(self, text: str) -> bytes:
        return orjson.dumps(self._frame(text)) + b"\n"

    def closing(self) -> bytes:
        return orjson.dumps(self._frame("") | self._ending()) + b"\n"

    def _frame(self, text: str) -> Json:
        return {"model": self._model, "created_at": timestamp(), **self._content(text), "done": False}

    def _ending(self) -> Json:
        if not self._job.prompt_tokens:  # a request with nothing to answer only loads the model
            return {"done": True, "done_reason": "load"}
        wait_ns, prefill_ns, decode_ns = (round(phase_s * 1e9) for phase_s in self._phases_s())
        return {
            "done": True,
            "done_reason": self._finish_reason,
            "total_duration": wait_ns + prefill_ns + decode_ns,
            "load_duration": 0,
            "prompt_eval_count": self._job.prompt_tokens,
            "prompt_eval_duration": prefill_ns,
            "eval_count": self._job.output_tokens,
            "eval_duration": decode_ns,
        }


class OllamaChat(_Ollama):
    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}


class OllamaGenerate(_Ollama):
    def _content(self, text: str) -> Json:
        return {"response": text}


def timestamp() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")
