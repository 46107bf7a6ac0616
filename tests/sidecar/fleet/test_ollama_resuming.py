"""Which ways of resuming are tried on Ollama. The rows follow what its parsers and renderers do in 0.33."""

import json

import httpx
import pytest

from sidecar.engines.base import Call
from sidecar.engines.ollama import Ollama
from sidecar.engines.ollama_resuming import generate_call, resume_methods
from sidecar.engines.resumption import find_resumption
from sidecar.protocols.continuations.ollama import OllamaChatContinuation
from sidecar.protocols.continuations.words import Words

TEXT, THINKING, BOTH = Words(text="So"), Words(thinking="Well"), Words("Well", "So")
CHAT, GENERATE, COMPLETIONS = (Call(path, {}) for path in ("/api/chat", "/api/generate", "/v1/completions"))
WITH_TOOLS = Call("/api/chat", {"tools": [{}]})
UNTHINKING = Call("/api/chat", {"think": False})
RAW = Call("/api/generate", {"raw": True})
THINKS = {"capabilities": ["completion", "thinking"]}
PLAIN = {"template": "{{ .Prompt }}"}
TAGGED = THINKS | {"template": "<think>{{ .Thinking }}</think>"}
JINJA = {"template": "{% for message in messages %}{% endfor %}"}
GPT_OSS = THINKS | {"details": {"family": "gptoss"}}


def built_in(parser, renderer=None, thinks=True):
    modelfile = f"FROM x\nRENDERER {renderer or parser}\n" + (f"PARSER {parser}\n" if parser else "")
    return {"modelfile": modelfile} | (THINKS if thinks else {})


@pytest.mark.parametrize(
    ("shown", "original", "words", "expected"),
    [
        (PLAIN, CHAT, TEXT, "prefill generate"),
        (PLAIN, WITH_TOOLS, TEXT, "prefill"),
        (PLAIN, GENERATE, TEXT, "generate"),
        (PLAIN, COMPLETIONS, TEXT, "generate"),
        # After a prefill, the template's parser takes the rest of the thinking for text.
        (TAGGED, CHAT, THINKING, "tagged tagged_unthinking generate"),
        (TAGGED, WITH_TOOLS, BOTH, "prefill tagged tagged_unthinking"),
        # The model may have thought, unseen.
        (TAGGED, CHAT, TEXT, "prefill"),
        (TAGGED, COMPLETIONS, TEXT, ""),
        (TAGGED, Call("/v1/completions", {"think": False}), TEXT, ""),
        (TAGGED, UNTHINKING, TEXT, "prefill generate"),
        (TAGGED, Call("/v1/chat/completions", {"reasoning_effort": "none"}), TEXT, "prefill generate"),
        (JINJA, CHAT, TEXT, "prefill"),
        (JINJA, GENERATE, TEXT, "generate"),
        (JINJA | THINKS, CHAT, THINKING, ""),
        (JINJA | THINKS, CHAT, BOTH, ""),
        (GPT_OSS, CHAT, THINKING, "prefill"),
        (GPT_OSS, CHAT, BOTH, "prefill"),
        (GPT_OSS, GENERATE, BOTH, ""),
        (built_in("qwen3.5"), WITH_TOOLS, THINKING, "tagged tagged_unthinking"),
        (built_in("qwen3.5"), UNTHINKING, TEXT, "prefill generate"),
        (built_in("qwen3-vl-thinking"), CHAT, THINKING, "prefill"),
        (built_in("qwen3-vl-thinking"), GENERATE, BOTH, ""),  # it thinks even when told not to
        (built_in("qwen3-thinking"), WITH_TOOLS, TEXT, "tagged_unthinking"),
        (built_in("qwen3-thinking"), WITH_TOOLS, BOTH, "tagged_unthinking"),
        (built_in("glm-4.7"), CHAT, THINKING, "tagged_unthinking generate"),
        (built_in("gemma4"), UNTHINKING, TEXT, "prefill generate"),
        (built_in("gemma4"), CHAT, THINKING, "tagged tagged_unthinking generate"),
        # These drop the first space, or wait for a header.
        (built_in("laguna"), CHAT, BOTH, ""),
        (built_in("poolside-v1"), UNTHINKING, TEXT, ""),
        (built_in("glimmer"), CHAT, TEXT, ""),
        (built_in("not-yet-written", thinks=False), CHAT, TEXT, ""),
        # A prompt of ours would begin with two BOS tokens.
        (built_in("lfm2-thinking"), GENERATE, BOTH, ""),
        (built_in("", "deepseek3.1", thinks=False), CHAT, TEXT, "prefill"),
        (built_in("lfm2", thinks=False), RAW, TEXT, "generate"),
    ],
)
def test_only_what_the_models_parser_would_read_rightly_is_tried(shown, original, words, expected):
    methods = resume_methods(shown, original, words, takes_generate=True)
    assert [method.name.lower() for method in methods] == expected.split()


@pytest.mark.parametrize(("path", "top_p"), [("/v1/chat/completions", 0), ("/v1/completions", 1)])
def test_a_prompt_is_sampled_as_the_openai_route_would_have_it(path, top_p):
    body = {"model": "m", "top_p": 0, "max_tokens": 9, "stop": "."}
    options = generate_call(Call(path, body), "Hello").body["options"]
    assert options.items() >= {"temperature": 1, "top_p": top_p, "num_predict": 9}.items()
    assert list(options["stop"]) == ["."]


def gemma4(request):
    """Renders as Ollama 0.33 does. The Ollama that the real tests run leaves a turn's thinking out."""
    if request.url.path == "/api/show":
        return httpx.Response(200, json=built_in("gemma4"))
    body, rendered = json.loads(request.content), ""
    for turn in body.get("messages", ()):
        thought = f"<|channel>thought\n{turn['thinking']}\n<channel|>" if "thinking" in turn else ""
        rendered += (
            f"<|turn>{turn['role'].replace('assistant', 'model')}\n{thought}{turn['content']}<turn|>\n"
        )
    rendered = body.get("prompt") or f"{rendered}<|turn>model\n"
    return httpx.Response(200, json={"_debug_info": {"rendered_template": rendered}})


@pytest.mark.parametrize(("words", "added"), [(THINKING, "Well"), (BOTH, "Well\n<channel|>So")])
async def test_gemmas_thinking_is_written_back_between_its_own_tags(words, added):
    original = Call("/api/chat", {"model": "m", "messages": [{"role": "user", "content": "Hi"}]})
    async with httpx.AsyncClient(base_url="http://ollama", transport=httpx.MockTransport(gemma4)) as http:
        resumption = await find_resumption(Ollama(http, 1), original, OllamaChatContinuation(), words)
    path, body = resumption.call(words)
    assert path == "/api/generate"
    assert body["prompt"] == f"<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n{added}"
