"""What the simulated model says: filler text, of a length that suits the prompt and never varies.

Headway's predictor plays no part here, so the demo shows it guessing, and sometimes missing.
"""

import hashlib
import math
import random
import re
from dataclasses import dataclass, replace

from predictor import Prompt, Turn

_TOKEN = re.compile(r"\S{1,12}")  # each word of an answer is one token
_ROLE_TAG = re.compile("<(system|user|assistant|tool)>")
_TEMPLATE_TOKENS = 4  # around each turn
_WORDS = re.findall(
    r"\w+",
    "the a each every next last early late quiet busy long short train tram ferry signal platform "
    "timetable driver station bridge junction waits leaves passes follows reaches crosses before after",
)
_SENTENCE_TOKENS = 11
_EMBEDDING_DIMENSIONS = 32

_WORD_COUNT = re.compile(r"\b([1-9]\d{0,3})[ -]words?\b")
_TOKENS_PER_WORD = 1.3
# The first pattern that the question matches gives its typical length.
_TYPICAL_TOKENS = [
    (re.compile(r"\b(yes or no|one word|only the|just the|one synonym)\b"), 4),
    (re.compile(r"\b(brief(ly)?|sentence|short|haiku|title|translate|thanks)\b"), 25),
    (re.compile(r"\b(essai|essay|story|article|detail(ed)?|tutorial|guide|report|plan)\b"), 600),
    (re.compile(r"\b(write|explain|describe|compare|implement|list|recipe|why|how (do|does|can))\b"), 220),
]
_OTHER_TOKENS = 35
_MAX_OUTPUT_TOKENS = 100_000
_SPREAD = 0.3  # of the length's logarithm


@dataclass(frozen=True, slots=True)
class Answer:
    prompt_tokens: int
    tokens: list[str]
    cut_off: bool  # by the request's token limit
    conversation: bytes  # the same for every request of one conversation

    @property
    def text(self) -> str:
        return "".join(self.tokens)


def answer(prompt: Prompt, output_tokens: object = None) -> Answer:
    """If the last turn is the assistant's, this is the rest of the answer that it began.

    A body's `output_tokens` sets the whole answer's length. Unlike a token limit, it tells a proxy nothing.
    """
    turns = list(prompt.turns)
    prompt_tokens = sum(count_tokens(turn.text) for turn in turns)
    said = count_tokens(turns.pop().text) if turns and turns[-1].role == "assistant" else 0
    prompt_tokens += _TEMPLATE_TOKENS * len(turns)
    questions = [turn.text for turn in turns if turn.role == "user"] or [""]

    rng = random.Random(_digest(*(turn.text for turn in turns)))
    length = max(1, round(_typical_tokens(questions[-1]) * rng.lognormvariate(0, _SPREAD)))
    if isinstance(output_tokens, int) and 0 < output_tokens <= _MAX_OUTPUT_TOKENS:
        length = output_tokens
    if not turns:
        length = 0
    rest = [_token(rng.choice(_WORDS), index, length) for index in range(length)][said:]
    tokens = rest[: prompt.token_limit or None]
    return Answer(prompt_tokens, tokens, len(tokens) < len(rest), _digest(questions[0]))


def render(prompt: Prompt) -> str:
    """Its chat template, which leaves a last assistant turn open."""
    rendered = "".join(f"<{role}>{text}" for role, text in prompt.turns)
    return rendered if prompt.turns and prompt.turns[-1].role == "assistant" else f"{rendered}<assistant>"


def unrender(prompt: Prompt) -> Prompt:
    """The turns of a prompt whose one text has been through `render` already."""
    _, *parts = _ROLE_TAG.split("".join(text for _, text in prompt.turns))
    turns = list(map(Turn, parts[::2], parts[1::2]))
    return replace(prompt, turns=turns) if turns else prompt


def embedding(text: str) -> list[float]:
    """A unit vector that depends on the text and means nothing."""
    rng = random.Random(_digest(text))
    vector = [rng.gauss(0, 1) for _ in range(_EMBEDDING_DIMENSIONS)]
    norm = math.hypot(*vector)
    return [value / norm for value in vector]


def count_tokens(text: str) -> int:
    return len(_TOKEN.findall(text))


def _typical_tokens(question: str) -> float:
    question = question.lower()
    if asked := _WORD_COUNT.search(question):
        return int(asked[1]) * _TOKENS_PER_WORD
    return next((tokens for cue, tokens in _TYPICAL_TOKENS if cue.search(question)), _OTHER_TOKENS)


def _token(word: str, index: int, length: int) -> str:
    if index % _SENTENCE_TOKENS == 0:
        word = word.capitalize()
    if (index + 1) % _SENTENCE_TOKENS == 0 or index + 1 == length:
        word += "."
    return f" {word}" if index else word


def _digest(*texts: str) -> bytes:
    return hashlib.sha256("\0".join(texts).encode()).digest()
