"""Every client that Headway knows. To add one, give it a row here, and a shape in the tests.

The first row that fits wins. Go by headers and a request's shape, since wording changes with each release.
"""

import re

from policies.job import ServiceClass
from sidecar.clients import open_webui
from sidecar.clients.base import Asked, Client, Person
from sidecar.protocols.reading import json_object, positive_count, section

_AIDER_PROMPT = re.compile("Act as an expert (software|code|architect)")


def _is_codex_housekeeping(asked: Asked) -> bool:
    metadata = json_object(asked.head.fields.get(b"x-codex-turn-metadata", b"")) or {}
    return metadata.get("request_kind") in ("memory", "prewarm")


def _is_opencode_title(asked: Asked) -> bool:
    """Its summary of a full context has no tools either, but has the model's own turns."""
    prompt = asked.work.prompt
    return not prompt.tool_count and all(turn.role != "assistant" for turn in prompt.turns)


def _is_from_aider(asked: Asked) -> bool:
    """It works out a context size for each prompt, where people choose round ones."""
    context_tokens = positive_count(section(asked.body, "options").get("num_ctx")) or 0
    is_worked_out = bool(context_tokens % 256 and context_tokens % 100)
    return is_worked_out or any(_AIDER_PROMPT.match(turn.text) for turn in asked.work.prompt.turns[:1])


def _streams(asked: Asked) -> bool:
    return asked.streams


CLIENTS = (
    Client(
        name="open-webui",
        user_agent=re.compile(r"Python/\S+ aiohttp/"),
        has_its_shape=open_webui.has_its_shape,
        service_class=ServiceClass.INTERACTIVE,
        is_background=open_webui.is_background,
        person_headers={
            "X-OpenWebUI-User-Id": open_webui.person_by_id,
            "X-OpenWebUI-User-Jwt": open_webui.person_by_token,
        },
        session_headers=("X-OpenWebUI-Chat-Id",),
        advice={
            "gave_up": "Raise its AIOHTTP_CLIENT_TIMEOUT, which is in seconds.",
            "unnamed": "Start it with ENABLE_FORWARD_USER_INFO_HEADERS=true. "
            "If it has a key, mark that `delegate: true`.",
        },
    ),
    Client(
        name="ollama",  # its command and its app
        user_agent=re.compile("ollama/"),
        service_class=ServiceClass.INTERACTIVE,
        earns_its_class=_streams,
    ),
    Client(
        name="browser",
        user_agent=re.compile("Mozilla/"),
        has_its_shape=lambda asked: b"origin" in asked.head.fields,
        service_class=ServiceClass.INTERACTIVE,
        earns_its_class=_streams,
    ),
    Client(
        name="codex",
        user_agent=re.compile("codex[_ -]", re.IGNORECASE),
        service_class=ServiceClass.AGENT,
        is_background=_is_codex_housekeeping,
        session_headers=("Thread-Id", "Session-Id"),
        takes_empty_events=True,
    ),
    Client(
        name="opencode",
        user_agent=re.compile("opencode/"),
        service_class=ServiceClass.AGENT,
        is_background=_is_opencode_title,
        session_headers=("X-Session-Id",),
        patience_s=300,
        takes_empty_events=True,
    ),
    Client(
        name="qwen-code",
        user_agent=re.compile("QwenCode/"),
        service_class=ServiceClass.AGENT,
        patience_s=120,
        takes_empty_events=True,
        advice={"gave_up": "Raise its QWEN_CODE_API_TIMEOUT_MS."},
    ),
    Client(
        name="claude-code",
        user_agent=re.compile("claude-cli/"),
        service_class=ServiceClass.AGENT,
        session_headers=("X-Claude-Code-Session-Id",),
        patience_s=300,
        takes_empty_events=True,
    ),
    Client(
        name="aider",
        user_agent=re.compile("litellm/|OpenAI/Python"),
        has_its_shape=_is_from_aider,
        service_class=ServiceClass.AGENT,
        patience_s=600,
        takes_empty_events=True,
        advice={"gave_up": "Raise its --timeout, which is in seconds."},
    ),
    Client(
        name="litellm",
        user_agent=re.compile("litellm/"),
        person_headers=dict.fromkeys(
            ("X-LiteLLM-User_Api_Key_End_User_Id", "X-LiteLLM-User_Api_Key_User_Id"),
            lambda name, _: Person(name),
        ),
    ),
)
