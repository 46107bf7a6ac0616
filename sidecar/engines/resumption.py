"""Finds a request that would carry an answer on, and proves it by having the engine render the prompt.

A template that closes the last turn would start the answer again under status 200, and an Ollama that is
short of context would silently drop the user's message. Both show in the rendered prompt.
"""

import asyncio
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sidecar.engines.base import Call, Engine, ResumeMethod
from sidecar.protocols import Json
from sidecar.protocols.continuations.base import Continuation
from sidecar.protocols.continuations.chat_form import assistant_turn
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import as_json
from sidecar.protocols.unpausable import Unpausable

CONTEXT_MARGIN_TOKENS = 128
_PADDING = " a" * CONTEXT_MARGIN_TOKENS  # a token each, in every tokeniser that we know of
_TAG = r"(?:<[^<>\s]{1,32}>|\[[^\[\]\s]{1,32}\])"
# A model wrote its own thinking tags, which we never saw; all else must match to the byte.
_HARMONY = r"(?:<\|end\|><\|start\|>assistant)?<\|channel\|>(?:analysis|final)<\|message\|>"
_GEMMA = r"<\|channel>thought"
_MARKUP = re.compile(rf"\s*(?:{_TAG}|{_HARMONY}|{_GEMMA})?\s*")
_ENDS_IN_A_TAG = re.compile(rf"{_TAG}\s*\Z")
_THINK = "<think>"
_SAMPLE_FIELDS = (
    *("model", "options", "keep_alive"),
    *("think", "reasoning", "reasoning_effort", "chat_template_kwargs"),
)
_SAMPLE_QUESTION, _SAMPLE_WORDS = "Hello", Words("Pondering", "Replying")


class ThinkingTags(NamedTuple):
    prompt_end: str = ""  # all that a template writes after the question, which may open the thinking
    opening: str = ""
    closing: str = ""

    def around(self, words: Words) -> str:
        """As the model wrote them."""
        if not words.thinking:
            return words.text
        if not words.text:
            return self.opening + words.thinking.lstrip()
        return self.opening + words.thinking.strip() + self.closing + words.text.lstrip()

    @property
    def opened_by_prompt(self) -> str:
        tag = None if self.opening.strip() else _ENDS_IN_A_TAG.search(self.prompt_end)
        return tag[0] if tag else ""


@dataclass(frozen=True, slots=True)
class Resumption:
    """How one answer goes on, on one engine."""

    engine: Engine
    original: Call
    continuation: Continuation
    method: ResumeMethod = ResumeMethod.PREFILL
    prompt: str = ""  # the original's, as rendered
    tags: ThinkingTags = field(default_factory=ThinkingTags)

    def call(self, words: Words) -> Call:
        (path, body), continuation = self.original, self.continuation
        if self.method is ResumeMethod.GENERATE:
            limited = Call(path, continuation.resumed(body, Words()))
            return self.engine.generate_call(limited, self.prompt + self.tags.around(words))
        if self.method.stops_thinking:
            body = continuation.without_thinking(body)
        if self.method.writes_tags and words.thinking:
            words = Words(text=self.tags.opened_by_prompt + self.tags.around(words))
        resumed = Call(path, continuation.resumed(body, words))
        return Call(path, self.engine.continuation(resumed, continuation.earlier_tokens))

    async def begin(self, words: Words) -> Call | None:
        """For the attempt itself. The continuation is told what will come of it. Raises httpx.HTTPError."""
        thinks_as_text = self.method.writes_tags and words.thinking and not words.text
        self.continuation.expect(
            closing_tag=self.tags.closing.strip() if thinks_as_text else "",
            generate=self.method is ResumeMethod.GENERATE,
        )
        if self.method is ResumeMethod.TOKEN_IDS:
            return await self.engine.with_token_ids(self.call(words), self.prompt + self.tags.around(words))
        return self.call(words)

    def renderable(self, words: Words | None = None) -> Call:
        """With these words, or else the original, in a form that the engine will render and count."""
        if words and self.method is ResumeMethod.TOKEN_IDS:
            return self.original.as_completion(self.prompt + self.tags.around(words))
        call = self.original if words is None else self.call(words)
        chat = self.continuation.as_chat(call.body) if call.path == self.original.path else None
        return Call(self.continuation.chat_path, chat) if chat else call


async def find_resumption(
    engine: Engine, original: Call, continuation: Continuation, words: Words
) -> Resumption | Unpausable:
    """One that works for these words, with room to spare. Raises httpx.HTTPError."""
    if not as_json(original.body):  # nested too deep to be written again, perhaps where it is not rendered
        return Unpausable.API
    plain = Resumption(engine, original, continuation)
    methods, prompt = await asyncio.gather(
        engine.resume_methods(original, continuation, words), engine.render(*plain.renderable())
    )
    if prompt is None:  # it is busy, wants a key or is too old; that says nothing of the template
        return Unpausable.API
    plain = replace(plain, prompt=prompt)
    if words.thinking and any(method.writes_tags for method in methods):
        tags = await _thinking_tags(plain)
        plain = replace(plain, tags=tags or plain.tags)
        methods = [method for method in methods if tags or not method.writes_tags]
    failure = Unpausable.THINKING if words.thinking else Unpausable.TEMPLATE if methods else Unpausable.API
    for method in methods:
        resumption = replace(plain, method=method)
        if method is ResumeMethod.TOKEN_IDS:
            tags = await _tags_for_token_ids(plain, words)
            if tags is None or not await engine.reads_token_ids(original, prompt):
                continue
            resumption = replace(resumption, tags=tags)
        if (unpausable := await _disproof(resumption, words)) is None:
            return resumption
        if unpausable is Unpausable.CONTEXT:
            return unpausable
    return failure


async def _disproof(resumption: Resumption, words: Words) -> Unpausable | None:
    engine, prompt, padded = resumption.engine, resumption.prompt, words.with_latest(words.latest + _PADDING)
    call = resumption.renderable(padded)
    if (rendered := await engine.render(*call)) is None:
        return Unpausable.TEMPLATE
    if resumption.method is not ResumeMethod.PREFILL:
        is_open = rendered == prompt + resumption.tags.around(padded)
    else:
        is_open = continues(prompt, rendered, *padded)
    if is_open:
        return None if await engine.has_room_for(rendered, call.body) else Unpausable.CONTEXT
    # Ollama makes room by dropping whole messages. A template may drop something too, but then always does.
    if _PADDING in rendered and len(rendered) < len(prompt) + len(padded.latest):
        briefly = await engine.render(*resumption.renderable(Words(*(part and "a" for part in words))))
        if briefly and briefly.startswith(prompt):
            return Unpausable.CONTEXT
    return Unpausable.TEMPLATE


async def _tags_for_token_ids(resumption: Resumption, words: Words) -> ThinkingTags | None:
    """None unless the engine's parser, which takes its state from the prompt, would find its place."""
    (path, body), prompt = resumption.original, resumption.prompt
    if not words.thinking:
        if words.text.lstrip().startswith(_THINK):  # nothing parses it
            return ThinkingTags()
        # The model may have closed an empty thinking block, which leaves no trace in its stream.
        finished = await resumption.engine.render(path, resumption.continuation.resumed(body, words))
        return ThinkingTags() if finished and finished.startswith(prompt + words.text) else None
    tags = await _thinking_tags(resumption)
    if prompt.rstrip().endswith(_THINK):  # many such templates drop the thinking from a finished turn
        return tags or ThinkingTags(closing="\n</think>\n\n")
    # Of the parsers for other tags, some must see the model open its thinking.
    return tags if tags and tags.opening.strip() == _THINK else None


async def _thinking_tags(resumption: Resumption) -> ThinkingTags | None:
    """From how the template writes a finished turn."""
    engine, path = resumption.engine, resumption.continuation.chat_path
    settings = {key: value for key, value in resumption.renderable().body.items() if key in _SAMPLE_FIELDS}
    question: Json = {"role": "user", "content": _SAMPLE_QUESTION}
    answer = assistant_turn(_SAMPLE_WORDS, []) | {"thinking": _SAMPLE_WORDS.thinking}
    asked, answered = await asyncio.gather(
        *(engine.render(path, settings | {"messages": turns}) for turns in ([question], [question, answer]))
    )
    if not (asked and answered and answered.startswith(asked)):
        return None
    opening, _, rest = answered.removeprefix(asked).partition(_SAMPLE_WORDS.thinking)
    closing, found, _ = rest.partition(_SAMPLE_WORDS.text)
    tags = ThinkingTags(asked.rpartition(_SAMPLE_QUESTION)[2], opening, closing)
    ends_alike = resumption.prompt.endswith(tags.prompt_end[tags.prompt_end.rfind("<") :])
    is_markup = closing.strip() and _MARKUP.fullmatch(opening) and _MARKUP.fullmatch(closing)
    return tags if found and ends_alike and is_markup else None


def continues(original: str, resumed: str, thinking: str, text: str) -> bool:
    """Whether `resumed` is the original prompt and then the answer so far, with its turn left open."""
    if not thinking:
        return resumed == original + text
    text = text.lstrip()  # a template has whitespace of its own after the thinking
    if not (thinking.strip() and resumed.startswith(original) and resumed.endswith(text or thinking.strip())):
        return False
    added = resumed[len(original) : len(resumed) - len(text)]
    opening, found, closing = added.partition(thinking.strip())
    closed_rightly = bool(closing.strip()) == bool(text)
    return bool(found and closed_rightly and _MARKUP.fullmatch(opening) and _MARKUP.fullmatch(closing))
