"""How Ollama can be made to go on with an answer, which depends on what parses its model's output."""

import re

from sidecar.engines.base import Call, ResumeMethod
from sidecar.protocols import Json
from sidecar.protocols.continuations.events import text_of
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import section, stop_strings

GENERATE_PATH, COMPLETIONS_PATH = "/api/generate", "/v1/completions"
_PARSER = re.compile(r"^PARSER (\S+)", re.MULTILINE)
# Built-in parsers, by what they do after an unfinished turn. Any other may take resumed text for thinking.
_RESUME_THINKING = ("harmony", "qwen3-vl-thinking")
_RESUME_TEXT = (
    *_RESUME_THINKING,
    *("qwen3.5", "ornith", "cogito", "cohere", "deepseek3", "gemma4", "laguna", "lfm2-thinking"),
    *("ministral", "nemotron-3-nano", "nemotron-3.5-nano", "olmo3-think"),
)
# These leave a stray closing tag in the text, and their models' prompts need nothing put before them.
_PASS_TAGS = ("", "qwen3", "qwen3-thinking", "qwen3-coder", "qwen3.5")
_KEPT_FIELDS = ("model", "options", "keep_alive", "shift", "truncate", "logprobs", "top_logprobs")
_SAMPLING_FIELDS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


def resume_methods(shown: Json, original: Call, words: Words, *, takes_generate: bool) -> list[ResumeMethod]:
    """In order of preference, for the model that /api/show has `shown`."""
    (path, body), parser = original, _parser_of(shown)
    thinks = "thinking" in str(shown.get("capabilities"))
    # With neither, the model is served through its own Jinja template, and llama-server parses.
    parses_itself = bool(parser) or ".Thinking" in text_of(shown, "template")
    in_thinking, methods = not words.text, []
    if path not in (GENERATE_PATH, COMPLETIONS_PATH):
        if in_thinking:
            knows_its_place = parser in _RESUME_THINKING or not parses_itself
        else:
            knows_its_place = not (thinks and parser) or parser in _RESUME_TEXT
        if knows_its_place:
            methods.append(ResumeMethod.PREFILL)
        if words.thinking and parses_itself and parser in _PASS_TAGS:
            methods += [ResumeMethod.TAGGED] if not parser or parser in _RESUME_TEXT else []
            methods.append(ResumeMethod.TAGGED_UNTHINKING)
        elif thinks and not (words.thinking or knows_its_place):
            methods.append(ResumeMethod.TAGGED_UNTHINKING)
    # /v1/completions does not show thinking, and /api/generate does not parse tool calls.
    shows_all = not thinks or bool(words.thinking) or body.get("think") is False
    parses_alike = parser in _PASS_TAGS if path == GENERATE_PATH else not parser
    if takes_generate and shows_all and parses_alike and not body.get("tools"):
        methods.append(ResumeMethod.GENERATE)
    return methods


def generate_call(original: Call, prompt: str) -> Call:
    """The prompt goes to the model as it is, and what comes back is not parsed for thinking."""
    native = as_generate(original)
    body = {key: native[key] for key in _KEPT_FIELDS if key in native} | {"prompt": prompt, "think": False}
    # A raw answer would lack the `context` that /api/generate otherwise gives.
    wants_context = original.path == GENERATE_PATH and not native.get("raw")
    return Call(GENERATE_PATH, body | ({"template": "{{ .Prompt }}"} if wants_context else {"raw": True}))


def as_generate(call: Call) -> Json:
    """With the options that Ollama's OpenAI routes would set."""
    path, body = call
    if path.startswith("/api/"):
        return body
    options: Json = {"temperature": 1.0, "top_p": 1.0}
    if path == COMPLETIONS_PATH:
        options |= {"frequency_penalty": 0, "presence_penalty": 0}
    options |= {key: body[key] for key in _SAMPLING_FIELDS if body.get(key) is not None}
    options |= {"num_predict": body["max_tokens"]} if body.get("max_tokens") is not None else {}
    options |= {"stop": stop_strings(body)} if body.get("stop") else {}
    return {key: body[key] for key in ("model", "prompt", "suffix") if key in body} | {"options": options}


def _parser_of(shown: Json) -> str:
    if named := _PARSER.search(text_of(shown, "modelfile")):
        return named[1]
    return "harmony" if section(shown, "details").get("family") in ("gptoss", "gpt-oss") else ""
