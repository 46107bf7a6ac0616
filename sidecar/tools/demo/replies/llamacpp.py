"""llama.cpp's own /completion."""

from sidecar.tools.demo.replies.base import Json, Reply
from sidecar.tools.demo.replies.sse import sse_data


class LlamaCppCompletion(Reply):
    def whole(self) -> Json:
        job = self._job
        _, prefill_s, decode_s = self._phases_s()
        return self._frame(self._answer.text, job.output_tokens) | {
            "stop": True,
            "id_slot": 0,
            "model": self._model,
            "truncated": False,
            "stop_type": "limit" if self._answer.cut_off else "eos",
            "stopping_word": "",
            "tokens_cached": job.prompt_tokens + job.output_tokens,
            "timings": {
                "cache_n": job.cached_tokens,
                "prompt_n": job.prompt_tokens - job.cached_tokens,
                "prompt_ms": prefill_s * 1000,
                "predicted_n": job.output_tokens,
                "predicted_ms": decode_s * 1000,
            },
        }

    def token(self, text: str) -> bytes:
        return sse_data(self._frame(text, next(self._frame_numbers) + 1))

    def closing(self) -> bytes:
        return sse_data(self.whole() | {"content": ""})

    def _frame(self, text: str, tokens_predicted: int) -> Json:
        return {
            "index": 0,
            "content": text,
            "tokens": [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": tokens_predicted,
            "tokens_evaluated": self._job.prompt_tokens,
        }
