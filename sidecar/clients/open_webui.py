"""Open WebUI's requests. Unless it is told to name its people, its headers are only aiohttp's."""

import base64
from urllib.parse import unquote

from sidecar.clients.base import Asked, Person
from sidecar.http.messages import RequestHead
from sidecar.protocols.reading import json_object, objects_in, section, text_of

# Each group of its built-in tools can be turned off, so any one will do.
_OWN_TOOLS = frozenset({"calculate_timestamp", "query_knowledge_files", "search_chats", "view_note"})
_MAX_QUERY_TOKENS = 100  # it cuts a document into pieces of about 250


def has_its_shape(asked: Asked) -> bool:
    if asked.work.prompt.tool_count:
        tools = objects_in(asked.body, "tools")
        return any(text_of(section(each, "function") or each, "name") in _OWN_TOOLS for each in tools)
    return any(turn.text.startswith("### Task:") for turn in asked.work.prompt.turns[-1:])


def is_background(asked: Asked) -> bool:
    """Titles, tags and follow-ups; and scripts that use it as a gateway. A chat waits for search queries."""
    prompt = asked.work.prompt
    if asked.head.fields.get(b"x-openwebui-auth-type") == b"api_key":
        return True
    if not asked.work.answers:  # a chat waits for its question's embedding too
        return asked.work.prompt_tokens > _MAX_QUERY_TOKENS
    is_task = not (asked.streams or prompt.tool_count) and len(prompt.turns) == 1
    return is_task and '"queries"' not in prompt.turns[0].text


def person_by_id(user_id: str, head: RequestHead) -> Person:
    return Person(user_id, unquote(head.text(b"x-openwebui-user-name")))


def person_by_token(token: str, _: RequestHead) -> Person:
    """Its signature is not checked, since it is trusted only where a plain header would be."""
    try:
        claims = json_object(base64.urlsafe_b64decode(token.split(".")[1] + "==")) or {}
    except (IndexError, ValueError):
        claims = {}
    return Person(text_of(claims, "sub"), text_of(claims, "name"))
