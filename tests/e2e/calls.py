"""Each API as its official client calls it. A call yields plain dicts: a stream's events, or the reply."""

import contextlib
import json
import ssl
import uuid
from dataclasses import dataclass, field

import anthropic
import httpx
import ollama
import openai

QUESTION = "The capital of France is"  # it has an answer with or without a chat template
ESSAY = "Write a long story about a dragon."  # smol goes on for hundreds of tokens
TIMEOUT_S = 120

# Never used, but a client without one spends longer loading certificates than a call takes.
_DIRECT = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "trust_env": False, "timeout": TIMEOUT_S}


@dataclass(frozen=True)
class Ask:
    url: str
    stream: bool = False
    model: str = "smol"
    prompt: str = QUESTION
    max_tokens: int = 4
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]

    @property
    def headers(self):
        return {"X-Request-Id": self.request_id}


def openai_client(ask):
    return openai.OpenAI(base_url=f"{ask.url}/v1", **_sdk_settings(openai, ask))


def anthropic_client(ask):
    return anthropic.Anthropic(base_url=ask.url, **_sdk_settings(anthropic, ask))


def ollama_client(ask):
    return contextlib.closing(ollama.Client(ask.url, headers=ask.headers, **_DIRECT))


def http_client(ask):
    return httpx.Client(base_url=ask.url, headers=ask.headers, **_DIRECT)


def openai_chat(ask):
    yield from _openai_chat(ask, **_usage_option(ask))


def openai_chat_without_usage(ask):
    yield from _openai_chat(ask)


def openai_completion(ask):
    with openai_client(ask) as client:
        settings = _openai_settings(ask) | _usage_option(ask)
        yield from _dicts(ask, client.completions.create(prompt=ask.prompt, **settings))


def openai_response(ask):
    with openai_client(ask) as client:
        settings = _openai_settings(ask, limit="max_output_tokens")
        yield from _dicts(ask, client.responses.create(input=ask.prompt, **settings))


def openai_embedding(ask):
    with openai_client(ask) as client:
        yield from _dicts(ask, client.embeddings.create(model=ask.model, input=[ask.prompt, "Paris"]))


def anthropic_message(ask):
    with anthropic_client(ask) as client:
        reply = client.messages.create(
            model=ask.model,
            messages=ask.messages,
            max_tokens=ask.max_tokens,
            stream=ask.stream,
            extra_body={"temperature": 0},
        )
        yield from _dicts(ask, reply)


def ollama_chat(ask):
    with ollama_client(ask) as client:
        yield from _dicts(ask, client.chat(ask.model, ask.messages, **_ollama_settings(ask)))


def ollama_generate(ask):
    with ollama_client(ask) as client:
        yield from _dicts(ask, client.generate(ask.model, ask.prompt, **_ollama_settings(ask)))


def ollama_embed(ask):
    with ollama_client(ask) as client:
        yield from _dicts(ask, client.embed(ask.model, [ask.prompt, "Paris"]))


def llama_completion(ask):
    """llama.cpp's own API has no official client."""
    body = {"prompt": ask.prompt, "n_predict": ask.max_tokens, "temperature": 0, "stream": ask.stream}
    with http_client(ask) as client, client.stream("POST", "/completion", json=body) as response:
        if response.is_error:
            response.read()
            response.raise_for_status()
        for line in filter(None, response.iter_lines()):
            yield json.loads(line.removeprefix("data: "))


def _sdk_settings(sdk, ask):
    return {
        "api_key": "unused",
        "max_retries": 0,
        "default_headers": ask.headers,
        "http_client": sdk.DefaultHttpxClient(**_DIRECT),
    }


def _openai_chat(ask, **options):
    with openai_client(ask) as client:
        settings = _openai_settings(ask) | options
        yield from _dicts(ask, client.chat.completions.create(messages=ask.messages, **settings))


def _openai_settings(ask, limit="max_tokens"):
    return {"model": ask.model, "stream": ask.stream, "temperature": 0, limit: ask.max_tokens}


def _usage_option(ask):
    return {"stream_options": {"include_usage": True}} if ask.stream else {}


def _ollama_settings(ask):
    return {"stream": ask.stream, "options": {"temperature": 0, "num_predict": ask.max_tokens}}


def _dicts(ask, reply):
    for part in reply if ask.stream else [reply]:
        yield part.model_dump(exclude_unset=True, warnings=False)
