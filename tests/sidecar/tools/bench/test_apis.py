from sidecar.tools.bench.apis import APIS
from sidecar.tools.bench.workload import plan

USER = {"role": "user", "content": "Hi"}


def test_an_openai_body_is_translated_for_ollama():
    body = {
        "messages": [USER],
        "max_tokens": 9,
        "stop": "\n",
        "options": {"num_ctx": 512},
        "output_tokens": 3,
    }
    assert APIS["ollama"].request(body) == {
        "messages": [USER],
        "stream": True,
        "options": {"num_ctx": 512, "num_predict": 9, "stop": ["\n"]},
    }


def test_an_ollama_body_is_translated_for_openai():
    body = {
        "prompt": "Hi",
        "system": "Be brief.",
        "options": {"num_predict": 9, "temperature": 0, "seed": -1},
    }
    assert APIS["openai"].request(body) == {
        "messages": [{"role": "system", "content": "Be brief."}, USER],
        "max_tokens": 9,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_a_shared_limit_replaces_each_kind_of_limit():
    body = {"prompt": "Hi", "max_completion_tokens": 1, "options": {"num_predict": 2}}
    (request,) = plan([body], 1, max_tokens=50)
    assert APIS["ollama"].request(request.body)["options"] == {"num_predict": 50}
    limits = {name: value for name, value in APIS["openai"].request(request.body).items() if "max" in name}
    assert limits == {"max_tokens": 50}
