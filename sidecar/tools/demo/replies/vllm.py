"""Where vLLM's chat and completion replies differ from Ollama's."""

from sidecar.protocols.reading import section
from sidecar.tools.demo.replies.base import Json
from sidecar.tools.demo.replies.openai import OpenAiChat, OpenAiCompletion, OpenAiReply


class _Vllm(OpenAiReply):
    sends_headers_at_once = True
    fingerprint = None
    _tokens_sent = 0

    def token(self, text: str) -> bytes:
        self._tokens_sent += 1
        return super().token(text)

    def _chunk(self, envelope: Json) -> bytes:
        options = section(self._request, "stream_options")
        if options.get("include_usage") and options.get("continuous_usage_stats"):
            envelope = envelope | self._usage(self._tokens_sent)
        return super()._chunk(envelope)


class VllmChat(_Vllm, OpenAiChat):
    def opening(self) -> bytes:
        return self._chunk(self._envelope(self.chunk_object, super()._content("", streamed=True), None))

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"delta": {"content": text}} if streamed else super()._content(text, streamed=False)


class VllmCompletion(_Vllm, OpenAiCompletion):
    pass
