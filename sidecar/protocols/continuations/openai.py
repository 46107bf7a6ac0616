"""OpenAI's chat and completions."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator

from sidecar.protocols.continuations.assembly import Assembly, Joined
from sidecar.protocols.continuations.base import Continuation, Piece
from sidecar.protocols.continuations.counts import mend_timings, mend_usage, with_lower_limits
from sidecar.protocols.continuations.events import Sse
from sidecar.protocols.continuations.turns import takes_a_turn, with_turn
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, objects_in, positive_count, section, text_of

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict")
_THINKING_FIELDS = ("reasoning_content", "reasoning")
_ENVELOPE_FIELDS = ("id", "object", "created", "model", "system_fingerprint")
_DONE, _DONE_FRAME = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE), b"data: [DONE]\n\n"


class _Choices(Continuation):
    format = Sse()
    takes_generate = True

    def __init__(self) -> None:
        super().__init__()
        self._envelope: Json = {}  # of the first attempt
        self._wants_usage = False

    def resumed(self, body: Json, words: Words) -> Json:
        self._wants_usage = section(body, "stream_options").get("include_usage") is True
        return with_lower_limits(self._with(body, words), self.earlier_tokens, *_LIMIT_FIELDS)

    def streamed(self, body: Json) -> Json:
        return super().streamed(body) | {"stream_options": {"include_usage": True}}

    def closing(self, last_frames: bytes) -> bytes:
        done = b"" if _DONE.search(last_frames) else _DONE_FRAME
        return done if self.finished else self._frame("", "length") + done

    def _note(self, event: Json, piece: Piece) -> None:
        if not self._envelope.get("id"):
            self._envelope = {key: event[key] for key in _ENVELOPE_FIELDS if key in event}

    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        event.update({key: value for key, value in self._envelope.items() if key in event})
        usage = section(event, "usage")
        mend_usage(usage, self.earlier_tokens, "completion_tokens", "prompt_tokens")
        if isinstance((details := section(usage, "completion_tokens_details")).get("reasoning_tokens"), int):
            details["reasoning_tokens"] += min(self._earlier_thinking_frames, self.earlier_tokens)
        mend_timings(section(event, "timings"), self.earlier_tokens, self.earlier_decode_s)
        self._put(first_choice(event), words)
        yield event

    def _from_generate(self, event: Json) -> bytes:
        if "error" in event:
            return self.format.encode({"error": {"message": event["error"], "type": "api_error"}})
        frames = self._frame(text, None) if (text := text_of(event, "response")) else b""
        if not event.get("done"):
            return frames
        frames += self._frame("", text_of(event, "done_reason") or "stop")
        if self._wants_usage:
            read, written = (
                positive_count(event.get(key)) or 0 for key in ("prompt_eval_count", "eval_count")
            )
            usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
            frames += self.format.encode(self._envelope | {"choices": [], "usage": usage})
        return frames + _DONE_FRAME

    def _frame(self, text: str, finish_reason: str | None) -> bytes:
        choice = {"index": 0, **self._holding(text), "finish_reason": finish_reason}
        return self.format.encode(self._envelope | {"choices": [choice]})

    @abstractmethod
    def _with(self, body: Json, words: Words) -> Json: ...

    @abstractmethod
    def _holding(self, text: str) -> Json:
        """The fields of a choice that add this text."""

    @abstractmethod
    def _put(self, choice: Json, words: Words) -> None: ...


class ChatContinuation(_Choices):
    call_marker = b'"tool_calls"'

    def __init__(self) -> None:
        super().__init__()
        self._thinks_in = _THINKING_FIELDS[0]
        self._has_role = False

    def fits(self, body: Json) -> bool:
        # No engine that we resume on has the older `functions`, so their calls are not followed.
        # With `echo`, the answer so far would come again.
        return takes_a_turn(body) and not any(map(body.get, ("store", "functions", "echo")))

    def as_chat(self, body: Json) -> Json:
        return body

    def without_thinking(self, body: Json) -> Json:
        return {key: value for key, value in body.items() if key != "reasoning"} | {
            "reasoning_effort": "none"
        }

    def assembly(self) -> Assembly:
        return _ChatAssembly()

    def _with(self, body: Json, words: Words) -> Json:
        return with_turn(body, words, self._thinks_in)

    def piece_of(self, event: Json) -> Piece:
        choice = first_choice(event)
        delta = section(choice, "delta")
        thinking = text_of(delta, _THINKING_FIELDS[0]) or text_of(delta, _THINKING_FIELDS[1])
        ends, calls_tool = bool(choice.get("finish_reason")), bool(delta.get("tool_calls"))
        return Piece(text_of(delta, "content"), thinking, ends, calls_tool)

    def _note(self, event: Json, piece: Piece) -> None:
        super()._note(event, piece)
        delta = section(first_choice(event), "delta")
        self._thinks_in = next((field for field in _THINKING_FIELDS if delta.get(field)), self._thinks_in)
        self._has_role |= "role" in delta

    def _mend(self, event: Json, words: Words) -> Iterator[Json]:
        for mended in super()._mend(event, words):
            if self._has_role:  # the official client would join a second to the first
                if only_names_role(mended) and not mended.get("usage"):
                    continue
                section(first_choice(mended), "delta").pop("role", None)
            yield mended

    def _holding(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _put(self, choice: Json, words: Words) -> None:
        delta = section(choice, "delta")
        if words.text or delta.get("content"):
            delta["content"] = words.text
        fields = [field for field in _THINKING_FIELDS if delta.get(field)]
        delta.update(dict.fromkeys(fields or [self._thinks_in] * bool(words.thinking), words.thinking))


class CompletionContinuation(_Choices):
    def fits(self, body: Json) -> bool:
        is_plain = not any(map(body.get, ("echo", "store", "best_of", "prompt_embeds")))
        return is_plain and bool(text_of(body, "prompt"))

    def assembly(self) -> Assembly:
        return _CompletionAssembly()

    def _with(self, body: Json, words: Words) -> Json:
        return body | {"prompt": body["prompt"] + words.text}

    def piece_of(self, event: Json) -> Piece:
        choice = first_choice(event)
        return Piece(text_of(choice, "text"), ends=bool(choice.get("finish_reason")))

    def _holding(self, text: str) -> Json:
        return {"text": text}

    def _put(self, choice: Json, words: Words) -> None:
        if choice.get("text"):
            choice["text"] = words.text


class _CompletionAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__(Sse())
        self._envelope, self._choice = Joined(), Joined("text")

    def _add(self, event: Json) -> None:
        self._envelope.add(event)
        self._choice.add(first_choice(event))

    def _reply(self) -> Json:
        return self._envelope.whole() | {"choices": [self._choice.whole()]}


class _ChatAssembly(_CompletionAssembly):
    def __init__(self) -> None:
        super().__init__()
        self._message = Joined("content", *_THINKING_FIELDS)
        self._message.add({"role": "assistant", "content": ""})
        self._calls = defaultdict[str, tuple[Joined, Joined]](lambda: (Joined(), Joined("arguments")))
        self._latest_call = ""

    def _add(self, event: Json) -> None:
        delta = first_choice(event).pop("delta", None)
        super()._add(event)
        if isinstance(delta, dict):
            for part in objects_in(delta, "tool_calls"):
                self._latest_call = text_of(part, "id") or self._latest_call  # Ollama's indexes can repeat
                call, function = self._calls[self._latest_call]
                call.add(part)
                function.add(section(part, "function"))
            self._message.add({key: value for key, value in delta.items() if value and key != "tool_calls"})

    def _reply(self) -> Json:
        calls = [call.whole() | {"function": function.whole()} for call, function in self._calls.values()]
        message = self._message.whole() | ({"tool_calls": calls} if calls else {})
        choice = self._choice.whole() | {"message": message}
        return self._envelope.whole() | {"object": "chat.completion", "choices": [choice]}


def only_names_role(event: Json) -> bool:
    choice = first_choice(event)
    delta = section(choice, "delta")
    adds = choice.get("finish_reason") or any(value for key, value in delta.items() if key != "role")
    return "role" in delta and not adds


def first_choice(event: Json) -> Json:
    choices = event.get("choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
