"""How Ollama can be made to go on with an answer, which depends on what parses its model's output."""

import re
from typing import NamedTuple

from sidecar.engines.base import Call, ResumeMethod
from sidecar.protocols import Json
from sidecar.protocols.continuations.base import COMPLETIONS_PATH
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import section, stop_strings, text_of

GENERATE_PATH = "/api/generate"

# Built-in parsers, by what they do in the middle of an answer. Any other may take resumed text for thinking
# or for a header, or drop its first space. The empty name stands for a model that has none.
_RESUME_THINKING = ("harmony", "qwen3-vl-thinking")
_RESUME_TEXT = (
    *("", *_RESUME_THINKING, "cogito", "cohere", "deepseek3", "functiongemma", "gemma4"),
    *("gemma4-no-thinking", "glm-ocr", "lfm2", "lfm2-thinking", "ministral", "nemotron-3-nano"),
    *("nemotron-3.5-nano", "olmo3", "olmo3-think", "ornith", "passthrough", "qwen3", "qwen3-coder"),
    *("qwen3-vl-instruct", "qwen3.5"),
)
# With thinking turned off these begin in text, and leave a stray closing tag in it.
_PASS_TAGS = (
    *("", "gemma4", "gemma4-no-thinking", "glm-4.7", "lfm2-thinking", "nemotron-3-nano", "nemotron-3.5-nano"),
    *("ornith", "qwen3", "qwen3-coder", "qwen3-thinking", "qwen3-vl-instruct", "qwen3.5"),
)
# These renderers write a BOS token. Ollama removes it from a chat, but would double it in a prompt of ours.
_WRITE_BOS = ("cogito", "cohere", "deepseek3.1", "glimmer", "laguna", "lfm2", "lfm2-thinking", "poolside-v1")
# Unlike `{{ .Prompt }}`, this leaves out the turns that a Modelfile's MESSAGE lines put first.
_PROMPT_ALONE = '{{ $last := "" }}{{ range .Messages }}{{ $last = .Content }}{{ end }}{{ $last }}'
_KEPT_FIELDS = ("model", "options", "keep_alive", "shift", "truncate", "logprobs", "top_logprobs")
_SAMPLING_FIELDS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


class _Model(NamedTuple):
    parser: str
    renderer: str
    thinks: bool
    uses_jinja: bool  # llama-server then renders and parses its chats, and is given no turn's thinking

    @classmethod
    def of(cls, shown: Json) -> "_Model":
        named = dict(re.findall(r"^(PARSER|RENDERER) (\S+)", text_of(shown, "modelfile"), re.MULTILINE))
        is_harmony = section(shown, "details").get("family") in ("gptoss", "gpt-oss")
        uses_jinja = "{%" in text_of(shown, "template") and not named
        parser = named.get("PARSER", "harmony" if is_harmony else "")
        return cls(parser, named.get("RENDERER", ""), thinks(shown), uses_jinja)


def thinks(shown: Json) -> bool:
    return "thinking" in str(shown.get("capabilities"))


def resume_methods(shown: Json, original: Call, words: Words, *, takes_generate: bool) -> list[ResumeMethod]:
    """In order of preference, for the model that /api/show has `shown`."""
    model, is_chat = _Model.of(shown), original.path not in (GENERATE_PATH, COMPLETIONS_PATH)
    if is_chat and model.uses_jinja:  # a prompt of ours would lack any markup that llama-server took out
        return [] if words.thinking else [ResumeMethod.PREFILL]
    methods = _as_a_turn(model, words) if is_chat else []
    return methods + [ResumeMethod.GENERATE] * (takes_generate and _generates_alike(model, original, words))


def _as_a_turn(model: _Model, words: Words) -> list[ResumeMethod]:
    resumes_text, passes_tags = model.parser in _RESUME_TEXT, model.parser in _PASS_TAGS
    usable = {
        ResumeMethod.PREFILL: resumes_text if words.text else model.parser in _RESUME_THINKING,
        ResumeMethod.TAGGED: passes_tags and resumes_text and words.thinking,
        ResumeMethod.TAGGED_UNTHINKING: passes_tags and (words.thinking or not resumes_text),
    }
    return [method for method, is_usable in usable.items() if is_usable]


def _generates_alike(model: _Model, original: Call, words: Words) -> bool:
    """/api/generate takes no tools. A model may have thought unseen: /v1/completions never shows that."""
    body = original.body
    thinking_is_off = body.get("think") is False or body.get("reasoning_effort") == "none"
    if original.path == COMPLETIONS_PATH:  # it has neither field
        thinking_is_off = False
    shows_all = not model.thinks or bool(words.thinking) or thinking_is_off
    reads_alike = _is_raw(original) or (model.parser in _PASS_TAGS and model.renderer not in _WRITE_BOS)
    return shows_all and reads_alike and not body.get("tools")


def generate_call(original: Call, prompt: str) -> Call:
    """The prompt goes to the model as it is, and what comes back is not parsed for thinking.

    It is raw only if the original was. A raw answer has no `context` and no built-in parser, and without
    that parser llama-server would hide a closing tag that is a special token.
    """
    native = as_generate(original)
    body = {key: native[key] for key in _KEPT_FIELDS if key in native} | {"prompt": prompt, "think": False}
    return Call(GENERATE_PATH, body | ({"raw": True} if _is_raw(original) else {"template": _PROMPT_ALONE}))


def as_generate(call: Call) -> Json:
    """With the options that Ollama's OpenAI routes would set."""
    path, body = call
    if path.startswith("/api/"):
        return body
    options: Json = {"temperature": 1.0, "top_p": 1.0}
    if path == COMPLETIONS_PATH:
        options |= {"frequency_penalty": 0, "presence_penalty": 0}
    options |= {key: body[key] for key in _SAMPLING_FIELDS if body.get(key) is not None}
    if path == COMPLETIONS_PATH and not options["top_p"]:  # there zero means unset
        options["top_p"] = 1.0
    options |= {"num_predict": body["max_tokens"]} if body.get("max_tokens") is not None else {}
    options |= {"stop": stop_strings(body)} if body.get("stop") else {}
    return {key: body[key] for key in ("model", "prompt", "suffix") if key in body} | {"options": options}


def _is_raw(call: Call) -> bool:
    return call.path == GENERATE_PATH and call.body.get("raw") is True
