"""A request's body, through every codec to a forecast and to what we would ask an engine."""

import functools
import json
import math

import httpx

from policies.queue_key import QueueKey
from sidecar.config import Settings
from sidecar.engines.base import Call
from sidecar.engines.llamacpp import LlamaCpp
from sidecar.engines.ollama import Ollama
from sidecar.engines.resumption import find_resumption
from sidecar.engines.sglang import SGLang
from sidecar.engines.vllm import Vllm
from sidecar.forecasting.forecaster import Forecaster
from sidecar.protocols import codec_of
from sidecar.protocols.blocks import MAX_BLOCKS, prompt_blocks
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.objects import references
from sidecar.protocols.reading import json_object
from sidecar.protocols.splitting import may_split, prefill_request
from sidecar.protocols.unpausable import Unpausable, unpausable_reasons

_TURNS = [{"role": "system", "content": "Be brief. " * 60}, {"role": "user", "content": "List 3 cats, é猫"}]
_PARTS = [
    {"type": "text", "text": "What is this?", "cache_control": {}},
    {"type": "image_url", "image_url": {"url": "data:,a"}},
    {"type": "tool_use", "input": {"a": 1}},
    {"type": "tool_result", "content": [{"type": "text", "text": "2"}]},
]
_BODIES = [
    {"messages": _TURNS, "stream": True, "max_tokens": 9, "n": 1, "seed": -1, "user": "u", "cache_salt": "a"},
    {"messages": [*_TURNS, {"role": "assistant", "content": "1."}], "chat_template_kwargs": {"a": 1}},
    {
        "messages": [{"role": "user", "content": _PARTS}],
        "system": _PARTS[:1],
        "thinking": {"type": "enabled"},
    },
    {"messages": [{"role": "assistant", "tool_calls": [{}]}], "tools": [{"a": 1}], "tool_choice": "auto"},
    {
        "messages": _TURNS,
        "options": {"num_ctx": 8, "num_predict": 9, "stop": ["a"], "top_k": 4},
        "think": True,
    },
    {"prompt": "Hi", "images": ["a"], "format": "json", "keep_alive": "0s", "reasoning_effort": "low"},
    {"prompt": [list(range(130))], "n_predict": 9, "response_format": {"type": "json_object"}, "stop": "a"},
    {"input": [{"arguments": "{}"}, {"output": "2"}], "instructions": "Hi", "previous_response_id": "resp_1"},
]
SEEDS = [json.dumps({"model": "m", **body}).encode() for body in _BODIES]
_CHAT = "/v1/chat/completions"
_PATHS = (_CHAT, "/v1/embeddings", "/v1/responses", "/v1/messages", "/api/chat", "/api/embed", "/completion")


@functools.cache
def _forecaster():
    return Forecaster(Settings())


@functools.cache
def _engines():
    transport = httpx.MockTransport(lambda _: httpx.Response(404))
    http = httpx.AsyncClient(base_url="http://backend", transport=transport)
    return [kind(http, None) for kind in (Ollama, LlamaCpp, Vllm, SGLang)]


async def check(data):
    body = json_object(data) or {}
    for path in _PATHS:
        codec = codec_of(path)
        work = codec.read(body)
        assert 0 <= work.prompt_tokens <= 4 * len(data) and 0 <= work.answers <= 128
        assert work.prompt.token_limit is None or 1 <= work.prompt.token_limit <= 10**7
        assert all(isinstance(text, str) for turn in work.prompt.turns for text in turn)
        assert all(isinstance(engine.queue_key(work), QueueKey) for engine in _engines())
        for question in (codec.streams, codec.only_unloads, codec.has_an_effect):
            assert isinstance(question(body), bool)
        assert all(isinstance(each.id, str) for each in references(b"POST", path, body))
        if may_split(path, body):
            assert prefill_request(path, body)["stream"] is False
        if path in (_CHAT, "/api/chat"):
            length = _forecaster().estimate(work.prompt, "tenant").length
            assert 0 <= length.low <= length.median <= length.limit and 0 <= length.mean < math.inf
    assert len(prompt_blocks(body, "m").hashes) <= MAX_BLOCKS
    # A field that the short cut does not expect, and which adds nothing, forces the general way.
    assert prompt_blocks(body, "m") == prompt_blocks({"images": None} | body, "m")
    assert all(isinstance(each, Unpausable) for each in unpausable_reasons(body))
    for engine in _engines()[:3]:
        for path in engine.resumed_paths:
            if (continuation := codec_of(path).continuation(path)).fits(body):
                continuation.as_chat(continuation.resumed(body, words := Words("Hmm", "So far")))
                if continuation.as_chat(body):
                    found = await find_resumption(engine, Call(path, body), continuation, words)
                    assert isinstance(found, Unpausable), "it resumes what was never rendered"
    assert body == (json_object(data) or {}), "the body was changed"
