"""OpenAI's responses."""

import time
from typing import Any

from sidecar.tools.demo.replies.base import Json, Reply
from sidecar.tools.demo.replies.sse import sse_event


class OpenAiResponse(Reply):
    def whole(self) -> Json:
        prompt, output = self._job.prompt_tokens, self._job.output_tokens
        return self._begun() | {
            "completed_at": int(time.time()),
            "status": "completed",  # Ollama says so even of an answer that was cut off
            "output": [self._item("completed", [self._part(self._answer.text)])],
            "usage": {
                "input_tokens": prompt,
                "output_tokens": output,
                "total_tokens": prompt + output,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def opening(self) -> bytes:
        return (
            self._event("created", response=self._begun())
            + self._event("in_progress", response=self._begun())
            + self._event("output_item.added", output_index=0, item=self._item("in_progress", []))
            + self._part_event("content_part.added", part=self._part(""))
        )

    def token(self, text: str) -> bytes:
        return self._part_event("output_text.delta", delta=text, logprobs=[])

    def closing(self) -> bytes:
        response = self.whole()
        return (
            self._part_event("output_text.done", text=self._answer.text, logprobs=[])
            + self._part_event("content_part.done", part=self._part(self._answer.text))
            + self._event("output_item.done", output_index=0, item=response["output"][0])
            + self._event("completed", response=response)
        )

    def _begun(self) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "completed_at": None,
            "status": "in_progress",
            "incomplete_details": None,
            "model": self._model,
            "instructions": self._request.get("instructions"),
            "output": [],
            "error": None,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "max_output_tokens": self._request.get("max_output_tokens"),
            "usage": None,
        }

    def _item(self, status: str, parts: list[Json]) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "status": status,
            "role": "assistant",
            "content": parts,
        }

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _event(self, name: str, **fields: Any) -> bytes:
        return sse_event(f"response.{name}", sequence_number=next(self._frame_numbers), **fields)

    def _part_event(self, name: str, **fields: Any) -> bytes:
        return self._event(name, item_id=f"msg_{self._id}", output_index=0, content_index=0, **fields)
