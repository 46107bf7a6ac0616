"""A real server that dies gives each official client an error of its own kind, until it is back."""

import anthropic
import ollama
import openai
import pytest

from testbed.servers import Headway, LlamaServer, Ollama
from tests.e2e import calls
from tests.e2e.calls import ESSAY, Ask
from tests.e2e.waiting import eventually

# What a client raises when it is told of an error. A cut connection raises something else.
SHARED_APIS = {
    calls.openai_chat: openai.APIError,
    calls.openai_response: openai.APIError,
    calls.anthropic_message: anthropic.APIStatusError,
}
OLLAMA_APIS = SHARED_APIS | {calls.ollama_chat: ollama.ResponseError}


def answers(call, url):
    try:
        return list(call(Ask(url)))
    except tuple(OLLAMA_APIS.values()):
        return None


@pytest.mark.parametrize(
    ("engine", "errors"), [(Ollama, OLLAMA_APIS), (LlamaServer, SHARED_APIS)], ids=["ollama", "llama.cpp"]
)
def test_a_crash_mid_stream_is_an_error_and_service_resumes(real_servers, engine, errors):
    slots = len(errors)
    with engine(slots=slots) as backend, Headway(backend.url, flags=["--slots", str(slots)]) as headway:
        asks = {call: Ask(headway.url, stream=True, prompt=ESSAY, max_tokens=2000) for call in errors}
        streams = {call: call(ask) for call, ask in asks.items()}
        for stream in streams.values():
            next(stream)

        backend.kill()

        for call, stream in streams.items():
            with pytest.raises(errors[call], match="headway: ") as caught:
                list(stream)
            assert not isinstance(caught.value, openai.APIConnectionError)
            assert headway.record(asks[call].request_id)["outcome"] == "backend_failed"

        for call in errors:
            with pytest.raises(errors[call], match="headway: ") as caught:
                list(call(Ask(headway.url)))
            assert caught.value.status_code in (502, 503)

        backend.start()

        eventually(lambda: answers(calls.openai_chat, headway.url))
        for call in errors:
            assert list(call(Ask(headway.url, stream=True)))
