"""llama-server's own completion."""

from collections.abc import Iterator

from sidecar.protocols.continuations.assembly import Assembly, Joined
from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.continuations.counts import mend_timings, move_tokens, with_lower_limits
from sidecar.protocols.continuations.events import Sse
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, positive_count, section, text_of

_LIMIT_FIELDS = ("n_predict", "max_tokens")


class LlamaCppContinuation(Continuation):
    format = Sse()
    _latest: Json
    _resumed_with = ""

    def fits(self, body: Json) -> bool:
        is_plain = not any(map(body.get, ("return_tokens", "response_fields", "n_indent")))
        return is_plain and bool(text_of(body, "prompt"))

    def resumed(self, body: Json, words: Words) -> Json:
        limited = with_lower_limits(body, self.earlier_tokens, *_LIMIT_FIELDS)
        return limited | {"prompt": body["prompt"] + words.text}

    def expect(self, *, closing_tag: str = "", generate: bool = False) -> None:
        super().expect(closing_tag=closing_tag, generate=generate)
        self._resumed_with = self.words.trimmed().text

    def assembly(self) -> Assembly:
        return _Assembly()

    def closing(self, last_frames: bytes) -> bytes:
        ending = {"content": "", "tokens": [], "stop": True, "stop_type": "limit"}
        return b"" if self.finished else self.format.encode(self._latest | ending)

    def piece_of(self, event: Json) -> Piece:
        return Piece(text_of(event, "content"), ends=event.get("stop") is True)

    def _note(self, event: Json, piece: Piece) -> None:
        self._latest = event

    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        move_tokens(event, self.earlier_tokens, "tokens_predicted", "tokens_evaluated")
        mend_timings(section(event, "timings"), self.earlier_tokens, self.earlier_decode_s)
        if event.get("content"):
            event["content"] = words.text
        if prompt := text_of(event, "prompt"):
            event["prompt"] = prompt.removesuffix(self._resumed_with)
        settings = section(event, "generation_settings")
        for field in _LIMIT_FIELDS:
            if limit := positive_count(settings.get(field)):
                settings[field] = limit + self.earlier_tokens
        yield event


class _Assembly(Assembly):
    def __init__(self) -> None:
        super().__init__(Sse())
        self._whole = Joined("content")

    def _add(self, event: Json) -> None:
        self._whole.add(event)

    def _reply(self) -> Json:
        reply = self._whole.whole()
        section(reply, "generation_settings")["stream"] = False
        return reply
