"""Ollama and llama-server turn Anthropic's API and the Responses API into chat, and will only render that.

These build the same chat, closely enough to show how a template treats its last turn and how long it is.
"""

from sidecar.protocols.continuations.words import Words
from sidecar.protocols.reading import Json, text_of

_SHARED_FIELDS = ("model", "chat_template_kwargs")
_EFFORTS = ("none", "low", "medium", "high")


def chat_form(body: Json, system: str, turns: list[Json], tools: list[Json], effort: object) -> Json:
    chat = {key: body[key] for key in _SHARED_FIELDS if key in body}
    chat["messages"] = [{"role": "system", "content": system}, *turns] if system else turns
    if tools:
        functions = ({key: each.get(key) for key in ("name", "description", "parameters")} for each in tools)
        chat["tools"] = [
            {"type": "function", "function": {key: value for key, value in each.items() if value is not None}}
            for each in functions
        ]
    return chat | ({"reasoning_effort": effort} if effort in _EFFORTS else {})


def assistant_turn(words: Words, calls: list[Json]) -> Json:
    """Each engine reads thinking from a field of its own."""
    thinking = dict.fromkeys(("reasoning", "reasoning_content"), words.thinking) if words.thinking else {}
    return {"role": "assistant", "content": words.text} | thinking | ({"tool_calls": calls} if calls else {})


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or "{}"}}


def text_in(content: object) -> str:
    if isinstance(content, list):
        return "".join(text_of(part, "text") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
