"""llama.cpp's own completion, infill, embedding and rerank routes."""

import re

from sidecar.protocols.base import Ending, Usage, last_count
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.continuations.llamacpp import LlamaCppContinuation
from sidecar.protocols.openai import OpenAI, with_timings
from sidecar.protocols.reading import Json

_CAPPED = re.compile(rb'"stop_type": ?"limit"')
_FINISHED = re.compile(rb'"stop": ?true')


class LlamaCpp(OpenAI):
    name = "llama.cpp"
    generating_paths = "/completion /completions /infill"
    pooling_paths = "/embedding /embeddings /rerank /reranking"
    limit_fields = ("n_predict", "max_tokens")
    envelope_frames = 1

    def continuation(self, path: str) -> Continuation | None:
        return LlamaCppContinuation() if path in ("/completion", "/completions") else None

    def usage(self, sample: bytes) -> Usage:
        usage = Usage(
            last_count(sample, b'"tokens_evaluated"') or super().usage(sample).prompt_tokens,
            last_count(sample, b'"tokens_predicted"'),
            capped=bool(_CAPPED.search(sample)),
        )
        return with_timings(usage, sample)

    def ending(self, last_frames: bytes) -> Ending:
        return Ending.COMPLETE if _FINISHED.search(last_frames) else super().ending(last_frames)

    def error(self, status: int, message: str) -> Json:
        kind = super().error(status, message)["error"]["type"]
        return {"error": {"code": status, "message": message, "type": kind}}
