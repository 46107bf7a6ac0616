"""Requests shaped as the real clients' are, with prompts of our own."""

import json
from typing import NamedTuple

AIOHTTP, LITELLM = "Python/3.11 aiohttp/3.14.5", "litellm/1.81.10"
CHAT, NATIVE = "/v1/chat/completions", "/api/chat"
RULES = "Keep each change small, and test it. " * 80  # long enough to be worth caching


class Shape(NamedTuple):
    client: str
    service_class: str
    path: str
    headers: dict
    body: dict

    def send(self, sender, headers=None, **fields):
        """`sender` is a proxy's `post` or `enqueue`."""
        return sender(self.body | fields, self.path, headers=self.headers | (headers or {}))


def tools(*names):
    return [{"type": "function", "function": {"name": name, "parameters": {}}} for name in names]


def turns(*texts, **fields):
    roles = ["system", "user", "assistant", "user"] if len(texts) > 1 else ["user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"model": "m", "messages": messages, "stream": True, **fields}


def by(user_agent, **headers):
    return {"User-Agent": user_agent} | {name.replace("_", "-"): value for name, value in headers.items()}


def open_webui(service_class, body, **headers):
    return Shape("open-webui", service_class, NATIVE, by(AIOHTTP, **headers), body)


def embedding(service_class, text):
    shape = open_webui(service_class, {"model": "m", "input": [text]}, x_openwebui_user_id="u1")
    return shape._replace(path="/api/embed")


def codex(service_class, kind):
    metadata = json.dumps({"session_id": "s1", "request_kind": kind})
    agent = "codex_exec/0.177.4 (Debian 12.0.0; x86_64) unknown (codex_exec; 0.177.4)"
    body = {
        "model": "m",
        "stream": True,
        "store": False,
        "input": [{"role": "developer", "content": [{"type": "input_text", "text": RULES}]}],
        "tools": [{"type": "function", "name": "exec_command", "parameters": {}}],
    }
    headers = by(agent, session_id="s1", thread_id="s1", x_codex_turn_metadata=metadata)
    return Shape("codex", service_class, "/v1/responses", headers, body)


def opencode(service_class, body):
    headers = by("opencode/1.19.5 ai-sdk/provider-utils/4.0.23 runtime/bun/1.4.4", x_session_id="s2")
    return Shape("opencode", service_class, CHAT, headers, body)


STEP = turns(RULES, "Fix the parser.", tools=tools("read", "edit"))
SHAPES = {
    "chat": open_webui("interactive", turns("Why?", tools=tools("ask_user", "calculate_timestamp"))),
    "named chat": open_webui("interactive", turns("Why?"), x_openwebui_user_id="u1"),
    "document question": open_webui("interactive", turns("### Task:\nAnswer from these pages.")),
    "search": open_webui("interactive", turns('### Task:\nReply with { "queries": [] }.', stream=False)),
    "title": open_webui("standard", turns("### Task:\nName this chat.", stream=False)),
    "reworded title": open_webui("standard", turns("A name?", stream=False), x_openwebui_user_id="u1"),
    "question's embedding": embedding("interactive", "What does the contract say about notice?"),
    "document's embedding": embedding("standard", RULES[:1000]),
    "script through it": open_webui(
        "standard", turns("Why?"), x_openwebui_user_id="u1", x_openwebui_auth_type="api_key"
    ),
    "ollama run": Shape(
        "ollama", "interactive", NATIVE, by("ollama/0.24.0 (amd64 linux) Go/go1.26"), turns("Why?")
    ),
    "page": Shape(
        "browser", "interactive", CHAT, by("Mozilla/5.0", origin="http://localhost"), turns("Why?")
    ),
    "unstreamed page": Shape(
        "browser", "standard", CHAT, by("Mozilla/5.0", origin="http://localhost"), turns("Why?", stream=False)
    ),
    "Go program": Shape(
        "ollama", "standard", NATIVE, by("ollama/0.0.0 Go/go1.26"), turns("Why?", stream=False)
    ),
    "codex": codex("agent", "turn"),
    "codex's summary": codex("agent", "compaction"),
    "codex's memory": codex("standard", "memory"),
    "opencode": opencode("agent", STEP),
    "opencode's summary": opencode("agent", turns(RULES, "Fix it.", "Done.", "Sum this up.")),
    "opencode's title": opencode("standard", turns(RULES, "Name this.")),
    "qwen-code": Shape("qwen-code", "agent", CHAT, by("QwenCode/0.24.4 (linux; x64)"), STEP),
    "claude-code": Shape(
        "claude-code",
        "agent",
        "/v1/messages",
        by(
            "claude-cli/2.1.358 (external, sdk-cli)", x_claude_code_session_id="s3", x_stainless_timeout="600"
        ),
        turns(RULES, max_tokens=32000, tools=[{"name": "Read", "input_schema": {}}]),
    ),
    "aider": Shape("aider", "agent", NATIVE, by(LITELLM), turns(RULES, "Fix it.", options={"num_ctx": 8938})),
    "aider by OpenAI's API": Shape(
        "aider", "agent", CHAT, by("OpenAI/Python 2.20.0"), turns("Act as an expert code reader.", "Why?")
    ),
    "gateway": Shape("litellm", "standard", NATIVE, by(LITELLM), turns("Why?", options={"num_ctx": 8192})),
    "script": Shape("openai", "standard", CHAT, by("OpenAI/Python 2.20.0"), turns("Why?", stream=False)),
    "streaming script": Shape("ollama-python", "standard", NATIVE, by("ollama-python/0.6.1"), turns("Why?")),
    "aiohttp script": Shape("python", "standard", NATIVE, by(AIOHTTP), turns("Why?", tools=tools("look_up"))),
    "PowerShell": Shape("mozilla", "standard", CHAT, by("Mozilla/5.0 PowerShell/7.5"), turns("Why?")),
}
