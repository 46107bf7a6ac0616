"""Ollama's own chat and generate."""

from abc import abstractmethod
from collections.abc import Iterator

from sidecar.protocols.continuations.assembly import Assembly, Joined
from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.continuations.counts import move_tokens, with_lower_limits
from sidecar.protocols.continuations.events import Lines
from sidecar.protocols.continuations.turns import takes_a_turn, with_turn
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, objects_in, section, text_of


class _Native(Continuation):
    format = Lines()
    chat_path = "/api/chat"
    takes_generate = True
    _text_field: str
    _latest: Json

    def resumed(self, body: Json, words: Words) -> Json:
        options = with_lower_limits(section(body, "options"), self.earlier_tokens, "num_predict")
        return self._with(body, words) | {"options": options}

    def without_thinking(self, body: Json) -> Json:
        return body | {"think": False}

    def closing(self, last_frames: bytes) -> bytes:
        if self.finished:
            return b""
        ending = self._latest | {"done": True, "done_reason": "length", "eval_count": self.tokens}
        self._put(self._delta(ending), Words())
        return self.format.encode(ending)

    def piece_of(self, event: Json) -> Piece:
        delta = self._delta(event)
        text, thinking = text_of(delta, self._text_field), text_of(delta, "thinking")
        return Piece(text, thinking, bool(event.get("done")), bool(delta.get("tool_calls")))

    def _note(self, event: Json, piece: Piece) -> None:
        self._latest = event

    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        move_tokens(event, self.earlier_tokens, "eval_count", "prompt_eval_count")
        for field in ("eval_duration", "total_duration"):
            if isinstance(event.get(field), int):
                event[field] += round(self.earlier_decode_s * 1e9)
        self._put(self._delta(event), words)
        yield event

    def _put(self, delta: Json, words: Words) -> None:
        if self._text_field in delta:
            delta[self._text_field] = words.text
        delta.pop("thinking", None)
        if words.thinking:
            delta["thinking"] = words.thinking

    @abstractmethod
    def _with(self, body: Json, words: Words) -> Json: ...

    @abstractmethod
    def _delta(self, event: Json) -> Json:
        """The part of the event that holds its words."""


class OllamaChatContinuation(_Native):
    call_marker = b'"tool_calls"'
    _text_field = "content"

    def fits(self, body: Json) -> bool:
        return takes_a_turn(body)

    def as_chat(self, body: Json) -> Json:
        return body

    def assembly(self) -> Assembly:
        return _ChatAssembly()

    def _with(self, body: Json, words: Words) -> Json:
        return with_turn(body, words, "thinking")

    def _delta(self, event: Json) -> Json:
        return section(event, "message")

    def _from_generate(self, event: Json) -> bytes:
        event.pop("context", None)
        if "response" in event:
            event["message"] = {"role": "assistant", "content": event.pop("response")}
        return self.format.encode(event)


class GenerateContinuation(_Native):
    _text_field = "response"

    def fits(self, body: Json) -> bool:
        return bool(text_of(body, "prompt"))

    def assembly(self) -> Assembly:
        return _GenerateAssembly()

    def _with(self, body: Json, words: Words) -> Json:
        return body | {"prompt": body["prompt"] + words.text}

    def _delta(self, event: Json) -> Json:
        return event

    def _from_generate(self, event: Json) -> bytes:
        return self.format.encode(event)


class _GenerateAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__(Lines())
        self._whole = Joined("response", "thinking")

    def _add(self, event: Json) -> None:
        self._whole.add(event)

    def _reply(self) -> Json:
        return self._whole.whole()


class _ChatAssembly(_GenerateAssembly):
    def __init__(self) -> None:
        super().__init__()
        self._message = Joined("content", "thinking")
        self._calls: list[Json] = []

    def _add(self, event: Json) -> None:
        super()._add(event)
        self._message.add(message := section(event, "message"))
        self._calls += objects_in(message, "tool_calls")

    def _reply(self) -> Json:
        message = self._message.whole() | ({"tool_calls": self._calls} if self._calls else {})
        return super()._reply() | {"message": message}
