"""Whether a reply shows that its model thought, without decoding it."""

import re

from sidecar.protocols.base import last_count

_EMPTY_BLOCK_TOKENS = 4
# In JSON, where Ollama escapes angle brackets.
_BLANK, _CLOSING = rb"(?:\\n| )*+", rb"(?:<|\\u003c)/think"
_THINKING = re.compile(rb'"(?:thinking|reasoning|reasoning_content)": ?"%b[^"]|"type": ?"reasoning"' % _BLANK)
_CLOSING_TAG = re.compile(_CLOSING)
_EMPTY_BLOCK = re.compile(rb'(?:"|think>|think\\u003e)%b%b' % (_BLANK, _CLOSING))


def shows_thinking(reply: bytes) -> bool:
    """For an unstreamed reply, in any API."""
    if b"think" not in reply and b"reasoning" not in reply:
        return False
    is_tagged = _CLOSING_TAG.search(reply) and not _EMPTY_BLOCK.search(reply)
    return bool(is_tagged or _THINKING.search(reply)) or counts_thinking(reply)


def counts_thinking(sample: bytes) -> bool:
    """By a reply's usage, which is all that shows of hidden thinking. An empty block counts a few tokens."""
    return (last_count(sample, b'"reasoning_tokens"') or 0) > _EMPTY_BLOCK_TOKENS
