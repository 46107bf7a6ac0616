"""The client's side of the chat APIs that a workload can be sent in."""

from dataclasses import dataclass
from typing import Any, Protocol

import orjson

from sidecar.tools.bench.workload import Body

# OpenAI's top-level fields that Ollama keeps under `options`, with the name that it gives each.
_OLLAMA_OPTIONS = {
    "max_completion_tokens": "num_predict",
    "max_tokens": "num_predict",
    "temperature": "temperature",
    "top_p": "top_p",
    "seed": "seed",
    "stop": "stop",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
}


@dataclass(slots=True)
class Usage:
    """What a streamed answer has shown so far."""

    chunks: int = 0  # frames that carried text, thinking or a tool call
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    finished: bool = False


class StreamError(Exception):
    """The server reported an error after it had answered 200."""


class Api(Protocol):
    chat_path: str
    models_path: str

    def request(self, body: Body) -> dict[str, Any]:
        """The streamed form of `body` in this API."""

    def read_line(self, line: bytes, seen: Usage) -> None:
        """Count one line of the answer. Raises one of `UNREADABLE` if it has another shape."""

    def model_names(self, listing: Any) -> list[str]: ...


UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)


class OpenAi:
    chat_path = "/v1/chat/completions"
    models_path = "/v1/models"

    def request(self, body: Body) -> dict[str, Any]:
        request = _as_chat(body) | {"stream": True, "stream_options": {"include_usage": True}}
        options = request.pop("options", None)
        if isinstance(options, dict):
            for name, option in _OLLAMA_OPTIONS.items():
                # Ollama's negative numbers mean "unlimited", which OpenAI says by silence.
                if name != "max_completion_tokens" and options.get(option) not in (None, -1, -2):
                    request.setdefault(name, options[option])
        return request

    def read_line(self, line: bytes, seen: Usage) -> None:
        if not line.startswith(b"data:"):
            return
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            return
        frame = _frame(data)
        for choice in frame.get("choices") or ():
            seen.chunks += _has_output(choice.get("delta") or {})
            seen.finished |= bool(choice.get("finish_reason"))
        if usage := frame.get("usage"):
            seen.prompt_tokens = _count(usage.get("prompt_tokens"))
            seen.output_tokens = _count(usage.get("completion_tokens"))

    def model_names(self, listing: Any) -> list[str]:
        return [str(model["id"]) for model in listing["data"] or ()]


class Ollama:
    chat_path = "/api/chat"
    models_path = "/api/tags"

    def request(self, body: Body) -> dict[str, Any]:
        request = _as_chat(body) | {"stream": True}
        moved = {option: request.pop(name) for name, option in _OLLAMA_OPTIONS.items() if name in request}
        if isinstance(moved.get("stop"), str):
            moved["stop"] = [moved["stop"]]
        if moved:
            options = request.get("options")
            request["options"] = options | moved if isinstance(options, dict) else moved
        return request

    def read_line(self, line: bytes, seen: Usage) -> None:
        if not line.strip():
            return
        frame = _frame(line)
        seen.chunks += _has_output(frame.get("message") or {})
        if frame.get("done"):
            seen.finished = True
            seen.prompt_tokens = _count(frame.get("prompt_eval_count"))
            seen.output_tokens = _count(frame.get("eval_count"))

    def model_names(self, listing: Any) -> list[str]:
        return [str(model["name"]) for model in listing["models"] or ()]


APIS: dict[str, Api] = {"openai": OpenAi(), "ollama": Ollama()}


def error_message(error: Any) -> str:
    """The text of an `error` field, which is a string in Ollama's API and an object in OpenAI's."""
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _as_chat(body: Body) -> dict[str, Any]:
    chat = dict(body)
    chat.pop("output_tokens", None)  # a training label, so that one file serves `train` and `bench`
    if "messages" not in chat:
        chat["messages"] = [{"role": "user", "content": chat.pop("prompt", "")}]
    if system := chat.pop("system", None):
        chat["messages"] = [{"role": "system", "content": system}, *chat["messages"]]
    return chat


def _frame(data: bytes) -> Any:
    frame = orjson.loads(data)
    if error := frame.get("error"):
        raise StreamError(error_message(error))
    return frame


def _has_output(message: Any) -> bool:
    return any(
        message.get(field)
        for field in ("content", "thinking", "reasoning", "reasoning_content", "tool_calls")
    )


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None
