import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.protocols import codec_of, read_prompt

SYSTEM_AND_USER = [("system", "Be brief"), ("user", "Why?")]
USER = {"role": "user", "content": "Why?"}
TEXT = [{"type": "text", "text": "Why?"}, {"type": "image", "source": {"data": "AAAA"}}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "developer", "content": "Be brief"}, USER], "max_completion_tokens": 9},
        ),
        (
            "/v1/messages",
            {
                "system": [{"text": "Be brief"}],
                "messages": [{"role": "user", "content": TEXT}],
                "max_tokens": 9,
            },
        ),
        ("/v1/responses", {"instructions": "Be brief", "input": "Why?", "max_output_tokens": 9}),
        ("/api/generate", {"system": "Be brief", "prompt": "Why?", "options": {"num_predict": 9}}),
        ("/completion", {"system": "Be brief", "prompt": ["Why?"], "n_predict": 9}),
    ],
)
def test_every_api_gives_the_same_prompt(path, body):
    prompt = codec_of(path).read(body).prompt
    assert (prompt.turns, prompt.token_limit) == (SYSTEM_AND_USER, 9)


@pytest.mark.parametrize(
    "body", [{"options": {"num_predict": 0}}, {"options": {"num_predict": -1}}, {"max_tokens": 5}]
)
def test_limits_that_ollama_does_not_apply(body):
    assert codec_of("/api/chat").read({"messages": [USER], **body}).prompt.token_limit is None


def test_embeddings_are_prefill_only_and_token_ids_count():
    work = codec_of("/v1/embeddings").read({"input": [[1, 2, 3], [4, 5]]})
    assert (work.answers, work.prompt_tokens) == (0, 5)


NAMES = """messages prompt input system content role text type options num_predict num_ctx max_tokens n model
tools tool_calls tool_choice function name is_error effort
stop think thinking reasoning format response_format keep_alive output"""
FIELDS = st.sampled_from(NAMES.split())
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False)
    | st.text(max_size=3)
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner), max_leaves=8
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(FIELDS, VALUES, max_size=8))
@pytest.mark.slow
def test_any_json_can_be_read(body):
    for path in ("/api/chat", "/v1/chat/completions"):
        work = codec_of(path).read(body)
        assert work.prompt_tokens >= 0
        assert all(isinstance(text, str) for _, text in work.prompt.turns)
        assert codec_of(path).only_unloads(body) in (True, False)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"seed": 1}, (None, None, None)),
        ({"think": True}, (True, None, None)),
        ({"think": "high"}, (True, "high", None)),
        ({"reasoning_effort": "low"}, (True, "low", None)),
        ({"reasoning_effort": "none"}, (False, None, None)),
        ({"reasoning": {"effort": "minimal", "max_tokens": 500}}, (True, "minimal", 500)),
        ({"thinking": {"type": "enabled", "budget_tokens": 2048}}, (True, None, 2048)),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, (True, "max", None)),
        ({"output_config": {"effort": "low"}}, (None, "low", None)),
        (
            {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"},
            (False, None, None),
        ),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, (True, "high", None)),
        ({"thinking_token_budget": 300}, (None, None, 300)),
        ({"thinking_budget_tokens": 0}, (False, None, None)),
        ({"thinking_budget_tokens": -1}, (None, None, None)),
    ],
)
def test_thinking_is_read_with_its_effort_and_budget(fields, expected):
    prompt = read_prompt({"messages": [USER], **fields})
    assert (prompt.thinking, prompt.effort, prompt.thinking_budget) == expected


@pytest.mark.parametrize(
    ("choice", "forced"),
    [
        ("required", True),
        ({"type": "function", "function": {"name": "f"}}, True),
        ({"type": "any"}, True),
        ({"type": "allowed_tools", "mode": "auto"}, False),
        ("auto", False),
        (None, False),
    ],
)
def test_a_forced_tool_is_read(choice, forced):
    assert read_prompt({"messages": [USER], "tools": [{}], "tool_choice": choice}).forced_tool is forced


def test_several_prompts_beside_an_empty_input_are_read():
    assert [text for _, text in read_prompt({"prompt": ["a", "b", "c"], "input": []}).turns] == [
        "a",
        "b",
        "c",
    ]
