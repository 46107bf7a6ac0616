"""The answer so far as the last turn of a request's `messages`."""

from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json


def takes_a_turn(body: Json) -> bool:
    """Whether its `messages` can be given an unfinished turn."""
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        return False
    last = messages[-1]
    is_plain = isinstance(last.get("content"), str) and last.keys() == {"role", "content"}
    return last.get("role") != "assistant" or is_plain


def with_turn(body: Json, words: Words, thinking_field: str) -> Json:
    messages = list(body["messages"])
    # Engines refuse, or mangle, two assistant turns in a row.
    opening = messages.pop()["content"] if messages[-1].get("role") == "assistant" else ""
    turn = {"role": "assistant", "content": opening + words.text}
    return body | {
        "messages": [*messages, turn | ({thinking_field: words.thinking} if words.thinking else {})]
    }
