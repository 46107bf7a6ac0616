"""OpenAI's chat and text completions, as Ollama serves them."""

import abc
from typing import ClassVar

from sidecar.protocols.reading import section
from sidecar.tools.demo.replies.base import Json, Reply
from sidecar.tools.demo.replies.sse import sse_data


class OpenAiReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    fingerprint: ClassVar[str | None] = "fp_ollama"

    @abc.abstractmethod
    def _content(self, text: str, *, streamed: bool) -> Json: ...

    def whole(self) -> Json:
        content = self._content(self._answer.text, streamed=False)
        usage = self._usage(self._job.output_tokens)
        return self._envelope(self.whole_object, content, self._finish_reason) | usage

    def token(self, text: str) -> bytes:
        return self._chunk(self._envelope(self.chunk_object, self._content(text, streamed=True), None))

    def closing(self) -> bytes:
        last = self._envelope(self.chunk_object, self._content("", streamed=True), self._finish_reason)
        frames = self._chunk(last)
        if section(self._request, "stream_options").get("include_usage"):
            frames += sse_data(last | {"choices": []} | self._usage(self._job.output_tokens))
        return frames + b"data: [DONE]\n\n"

    def _chunk(self, envelope: Json) -> bytes:
        return sse_data(envelope)

    def _envelope(self, kind: str, content: Json, finish_reason: str | None) -> Json:
        return {
            "id": f"{self.id_prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self.fingerprint,
            "choices": [{"index": 0, **content, "finish_reason": finish_reason}],
        }

    def _usage(self, output: int) -> Json:
        prompt = self._job.prompt_tokens
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        }


class OpenAiChat(OpenAiReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"delta" if streamed else "message": {"role": "assistant", "content": text}}


class OpenAiCompletion(OpenAiReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"text": text}
