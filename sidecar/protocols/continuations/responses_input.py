"""The `input` of a Responses request, as items and as the turns of a chat."""

from collections.abc import Iterator

from sidecar.protocols.continuations.chat_form import assistant_turn, text_in, tool_call
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, objects_in, text_of


def input_items(body: Json) -> list[Json]:
    text = text_of(body, "input")
    return [{"type": "message", "role": "user", "content": text}] if text else objects_in(body, "input")


def turns_of(items: list[Json]) -> Iterator[Json]:
    """The assistant's thinking, text and calls are items of their own, and make one turn."""
    words, calls = Words(), list[Json]()
    for item in items:
        text = text_in(item.get("content"))
        if item.get("type") == "reasoning":
            words = words._replace(thinking=text or text_of(item, "encrypted_content"))
        elif item.get("role") == "assistant":
            words = words._replace(text=words.text + text)
        elif "name" in item and "call_id" in item and "output" not in item:
            calls.append(tool_call(*(text_of(item, key) for key in ("call_id", "name", "arguments"))))
        else:
            if any(words) or calls:
                yield assistant_turn(words, calls)
            words, calls = Words(), []
            result = {"tool_call_id": text_of(item, "call_id"), "content": text_in(item.get("output"))}
            yield {"role": item["role"], "content": text} if "role" in item else {"role": "tool", **result}
    if any(words) or calls:
        yield assistant_turn(words, calls)
