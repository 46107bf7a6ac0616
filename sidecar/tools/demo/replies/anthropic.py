"""Anthropic's messages."""

from sidecar.tools.demo.replies.base import Json, Reply
from sidecar.tools.demo.replies.sse import sse_event


class AnthropicMessage(Reply):
    def whole(self) -> Json:
        return self._begun() | {
            "content": [{"type": "text", "text": self._answer.text}],
            "stop_reason": "max_tokens" if self._answer.cut_off else "end_turn",
            "usage": {"input_tokens": self._job.prompt_tokens, "output_tokens": self._job.output_tokens},
        }

    def opening(self) -> bytes:
        start = sse_event("message_start", message=self._begun())
        return start + sse_event("content_block_start", index=0, content_block={"type": "text", "text": ""})

    def token(self, text: str) -> bytes:
        return sse_event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(self) -> bytes:
        message = self.whole()
        return (
            sse_event("content_block_stop", index=0)
            + sse_event(
                "message_delta", delta={"stop_reason": message["stop_reason"]}, usage=message["usage"]
            )
            + sse_event("message_stop")
        )

    def _begun(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "usage": {"input_tokens": self._job.prompt_tokens, "output_tokens": 0},
        }
