"""What every API does: read a request, meter a reply, frame an error."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto

import orjson

from predictor import Prompt
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.reading import Json, estimate_prompt_tokens, json_object, positive_count, read_prompt

_NUMBER = re.compile(rb"\s*:\s*(\d{1,15}(?:\.\d{1,15})?)")
_SSE_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)
_CALL = re.compile(rb'"(?:tool_calls"(?!: ?(?:null|\[\]))|tool_use"|(?:function|custom_tool)_call"(?!:))')
_ID = re.compile(rb'"id": ?"([\w.:=-]{1,256})"')
_MAX_ANSWERS = 128


@dataclass(slots=True)
class Work:
    """What a request asks of a backend."""

    prompt: Prompt
    prompt_tokens: int  # an estimate
    answers: int  # 0 for an embedding; above 1 for several choices
    runner_options: str = ""  # settings that make Ollama load the model again when they change


@dataclass(slots=True)
class Usage:
    """What a backend says that it did. None where it does not say."""

    prompt_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # hidden reasoning included
    cached_tokens: int | None = None
    called_tool: bool = False
    capped: bool = False  # the answer hit a token limit
    prefill_s: float | None = None
    decode_s: float | None = None
    load_s: float | None = None
    of_one_answer: bool = False  # however many were asked for
    still_running: bool = False  # the backend works on after this reply


class Ending(Enum):
    """How a stream's last frames read."""

    COMPLETE = auto()
    ERROR = auto()  # the backend has told the client itself
    MISSING = auto()  # it just stops
    UNMARKED = auto()  # it just stops, which in this API is no sign of a fault


class Codec(ABC):
    """One API. To add one, subclass this in a file of its own, and list it in `registry`."""

    name: str
    # Its POST routes, separated by spaces. Every tenant may use them. A subclass inherits none.
    generating_paths = ""
    pooling_paths = ""  # they read a prompt and write no text, as embedding and reranking do
    form_paths = ""  # they may take a multipart form in place of JSON
    cheap_paths = ""  # they count tokens, render or steer, and so do not queue
    other_paths: re.Pattern[str] | None = None  # by how they begin; for the format of our errors
    limit_fields: tuple[str, ...] = ()  # in which a request limits its answer's tokens
    max_unload_bytes = 0  # a larger body is surely not one that `only_unloads`
    answers_in_text = True  # so that a reply's size says how many tokens it holds
    envelope_frames = 0  # frames of a whole stream that carry no token

    def __init_subclass__(cls) -> None:
        for name in ("generating_paths", "pooling_paths", "form_paths", "cheap_paths", "other_paths"):
            setattr(cls, name, vars(cls).get(name, getattr(Codec, name)))

    def __init__(self, *, generates: bool = True) -> None:
        self.generates = generates

    def read(self, body: Json) -> Work:
        prompt = read_prompt(body, self.limit_fields)
        choices = positive_count(body.get("n") or body.get("n_cmpl")) or 1
        answers = min(choices * _count_prompts(body.get("prompt")), _MAX_ANSWERS) if self.generates else 0
        return Work(prompt, estimate_prompt_tokens(body, prompt), answers)

    def only_unloads(self, body: Json) -> bool:
        """True for a body that asks for no work, but to have a model unloaded."""
        return False

    def streams(self, body: Json) -> bool:
        return self.generates and body.get("stream") is True

    def answers_in_sse(self, body: Json) -> bool:
        return self.streams(body)

    def has_an_effect(self, body: Json) -> bool:
        """Whether the server may do more for it than compute an answer."""
        return False

    def reply_id(self, sample: bytes) -> str | None:
        """The id by which a later request may name this reply."""
        return match[1].decode() if (match := _ID.search(sample)) else None

    def shows_output(self, sse_frames: bytes) -> bool:
        """Whether these frames prove that the prefill is over."""
        events = (json_object(data) for data in _SSE_DATA.findall(sse_frames))
        return any(event is None or not self.is_preamble(event) for event in events)

    def is_preamble(self, event: Json) -> bool:
        """True for an event that some engine sends before it has read the prompt."""
        return False

    def continuation(self, path: str) -> Continuation | None:
        """None if an answer on this path cannot be resumed."""
        return None

    @abstractmethod
    def usage(self, sample: bytes) -> Usage:
        """Reads the counts from a reply's first and last bytes."""

    @abstractmethod
    def ending(self, last_frames: bytes) -> Ending: ...

    @abstractmethod
    def error(self, status: int, message: str) -> Json: ...

    def empty_event(self, path: str, model: str) -> bytes | None:
        """A frame of a stream that adds nothing to the answer, if the API has one."""
        return None

    def error_frame(self, status: int, message: str) -> bytes:
        """An error for a stream that has already begun."""
        return sse_frame(self.error(status, message))


def _count_prompts(prompt: object) -> int:
    """A list is one prompt if it holds token ids."""
    return len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1


def sse_frame(data: Json, event: str | None = None) -> bytes:
    name = f"event: {event}\n".encode() if event else b""
    return name + b"data: " + orjson.dumps(data) + b"\n\n"


def last_number(sample: bytes, quoted_key: bytes, scale: float = 1.0) -> float | None:
    """The last value under a key, without decoding the reply. Text cannot match: its quotes are escaped."""
    position = sample.rfind(quoted_key)
    match = _NUMBER.match(sample, position + len(quoted_key)) if position >= 0 else None
    return float(match[1]) * scale if match else None


def cached_tokens(sample: bytes) -> int | None:
    """In any API. Only llama.cpp's own zero is believed: some engines write one where they have no count."""
    if sample.find(b"cache") < 0:
        return None
    counted = last_count(sample, b'"cached_tokens"') or last_count(sample, b'"cache_read_input_tokens"')
    return counted or last_count(sample, b'"cache_n"')


def calls_a_tool(sample: bytes) -> bool:
    """In any API. Some engines give every answer an empty list of calls."""
    return _CALL.search(sample) is not None


def last_count(sample: bytes, quoted_key: bytes) -> int | None:
    number = last_number(sample, quoted_key)
    return None if number is None else int(number)
