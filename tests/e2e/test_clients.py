"""The official clients get through Headway what they get directly, and Headway meters it right."""

import anthropic
import httpx
import ollama
import openai
import pytest

from tests.e2e import calls
from tests.e2e.calls import Ask

# What differs between two direct calls too.
VOLATILE = {
    *("id", "item_id", "created", "created_at", "completed_at", "timings"),
    *("total_duration", "load_duration", "prompt_eval_duration", "eval_duration"),
}
SHARED_APIS = [calls.openai_chat, calls.openai_completion, calls.openai_response, calls.anthropic_message]
GENERATIONS = [
    *(("ollama_pair", call) for call in [*SHARED_APIS, calls.ollama_chat, calls.ollama_generate]),
    *(("llama_pair", call) for call in [*SHARED_APIS, calls.llama_completion]),
]
EMBEDDINGS = [
    ("ollama_pair", calls.openai_embedding),
    ("ollama_pair", calls.ollama_embed),
    ("llama_embed_pair", calls.openai_embedding),
]
REFUSALS = (openai.APIStatusError, anthropic.APIStatusError, ollama.ResponseError, httpx.HTTPStatusError)

streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def pair(request):
    return request.getfixturevalue(request.param)


def without_volatile_values(value):
    if isinstance(value, list):
        return [without_volatile_values(item) for item in value]
    if isinstance(value, dict):
        return {key: ... if key in VOLATILE else without_volatile_values(item) for key, item in value.items()}
    return value


def reported_usage(events):
    """The prompt and output tokens that a reply states, in whichever API. Later events win."""
    counts = {}
    for event in events:
        holder = event.get("response") if event.get("type") == "response.completed" else event
        if event.get("type") == "message_start":
            holder = event["message"]
        counts |= {key: value for key, value in (holder.get("usage") or holder).items() if value is not None}

    def total(*keys):
        return sum(counts.get(key, 0) for key in keys)

    return (
        total(
            "prompt_tokens",
            "input_tokens",
            "cache_read_input_tokens",
            "prompt_eval_count",
            "tokens_evaluated",
        ),
        total("completion_tokens", "output_tokens", "eval_count", "tokens_predicted"),
    )


def assert_transparent(pair, call, **settings):
    """Returns the reply and Headway's record of it."""
    backend, headway = pair
    list(call(Ask(backend.url, **settings)))  # from here on, both sides find the prompt cached
    direct = list(call(Ask(backend.url, **settings)))
    ask = Ask(headway.url, **settings)
    proxied = list(call(ask))
    assert without_volatile_values(proxied) == without_volatile_values(direct)
    return proxied, headway.record(ask.request_id)


def refusal(call, ask):
    with pytest.raises(REFUSALS) as caught:
        list(call(ask))
    error = caught.value
    if isinstance(error, ollama.ResponseError):
        return type(error), error.status_code, error.error
    return type(error), error.response.status_code, error.response.text


def without_request_id(refused):
    """Ollama gives each error in Anthropic's API an id of its own."""
    kind, status, text = refused
    return kind, status, text.partition('"request_id"')[0]


@streamed_and_not
@pytest.mark.parametrize(("pair", "call"), GENERATIONS, indirect=["pair"])
def test_an_answer_is_the_same_and_is_metered_as_the_backend_counts(pair, call, stream):
    reply, record = assert_transparent(pair, call, stream=stream)
    prompt_tokens, output_tokens = reported_usage(reply)
    assert prompt_tokens > 0
    assert output_tokens > 0
    assert (record["prompt_tokens"], record["output_tokens"]) == (prompt_tokens, output_tokens)
    assert record["outcome"] == "completed"


@pytest.mark.parametrize("pair", ["ollama_pair", "llama_pair"], indirect=True)
def test_a_stream_that_asks_for_no_usage_gets_none_and_is_still_metered(pair):
    reply, record = assert_transparent(pair, calls.openai_chat_without_usage, stream=True)
    assert all(event["choices"] for event in reply)
    assert record["output_tokens"] == Ask.max_tokens


@pytest.mark.parametrize(("pair", "call"), EMBEDDINGS, indirect=["pair"])
def test_an_embedding_is_the_same_and_is_metered_as_the_backend_counts(pair, call):
    reply, record = assert_transparent(pair, call, model="embed")
    prompt_tokens, _ = reported_usage(reply)
    assert prompt_tokens > 0
    assert (record["prompt_tokens"], record["output_tokens"]) == (prompt_tokens, 0)


@streamed_and_not
@pytest.mark.parametrize(("pair", "call"), GENERATIONS, indirect=["pair"])
def test_a_refusal_is_the_same(pair, call, stream):
    backend, headway = pair
    # llama-server ignores the model's name, and Ollama trims a prompt that is too long.
    fault = {"model": "missing", "prompt": "a " * 5000}
    direct = refusal(call, Ask(backend.url, stream, **fault))
    proxied = refusal(call, Ask(headway.url, stream, **fault))
    assert without_request_id(proxied) == without_request_id(direct)


@pytest.mark.parametrize("pair", ["ollama_pair", "llama_pair"], indirect=True)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings", "/no/such/route"])
def test_the_backend_answers_a_body_that_is_not_json(pair, path):
    def post(server):
        with calls.http_client(Ask(server.url)) as client:
            response = client.post(path, content=b'{"model": "smol", "mess')
        return response.status_code, response.headers["content-type"], response.text

    direct, proxied = map(post, pair)
    assert direct[0] >= 400
    assert proxied == direct


@pytest.mark.parametrize("pair", ["ollama_pair", "llama_pair"], indirect=True)
def test_the_openai_client_lists_the_same_models(pair):
    def model_ids(server):
        with calls.openai_client(Ask(server.url)) as client:
            return sorted(model.id.removesuffix(":latest") for model in client.models.list())

    direct, proxied = map(model_ids, pair)
    assert "smol" in direct
    assert proxied == direct


def test_the_anthropic_client_counts_the_same_tokens(llama_pair):
    def count(server):
        ask = Ask(server.url)
        with calls.anthropic_client(ask) as client:
            return client.messages.count_tokens(model=ask.model, messages=ask.messages).input_tokens

    direct, proxied = map(count, llama_pair)
    assert proxied == direct > 0


def test_the_ollama_client_sees_the_same_models(ollama_pair):
    def models(server):
        with calls.ollama_client(Ask(server.url)) as client:
            listed = sorted(client.list().models, key=lambda model: model.model)
            resident = sorted(model.model for model in client.ps().models)
            return listed, resident, client.show("smol").template

    ollama_pair[0].load("smol")
    direct, proxied = map(models, ollama_pair)
    assert "smol:latest" in direct[1]
    assert proxied == direct
