"""What a reply says of the engine's cache, and of whether a tool runs next."""

import pytest

from sidecar.protocols.base import cached_tokens, calls_a_tool


@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        (b'{"usage":{"prompt_tokens_details":{"cached_tokens":96}}}', 96),
        (b'{"usage":{"input_tokens":4,"cache_read_input_tokens": 96}}', 96),
        (b'{"usage":{"prompt_tokens_details":{"cached_tokens":0}},"timings":{"cache_n":0}}', 0),
        (b'{"usage":{"input_tokens_details":{"cached_tokens":0}}}', None),
        (b'{"content":"\\"cached_tokens\\":7","usage":{"prompt_tokens_details":null}}', None),
    ],
)
def test_cached_tokens(reply, tokens):
    assert cached_tokens(reply) == tokens


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (b'{"choices":[{"finish_reason":"tool_calls"}]}', True),
        (b'{"message":{"tool_calls":[{"function":{"name":"ls"}}]},"done":true}', True),
        (b'{"delta":{"stop_reason":"tool_use"}}', True),
        (b'{"output":[{"type":"function_call","name":"ls"}]}', True),
        (b'{"output":[{"type":"custom_tool_call","name":"patch"}]}', True),
        (b'{"message":{"function_call":null,"tool_calls":[]},"finish_reason":"stop"}', False),
        (b'{"delta":{"tool_calls": null},"parallel_tool_calls":true}', False),
        (b'{"content":"Use \\"tool_calls\\" or \\"tool_use\\"."}', False),
    ],
)
def test_whether_it_calls_a_tool(reply, calls):
    assert calls_a_tool(reply) is calls
