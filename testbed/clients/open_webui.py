"""Open WebUI, and a person who chats as its page does: by a POST, with the answer on a socket."""

import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import httpx
import socketio

from testbed.clients.model import MODEL
from testbed.servers import INSTALL_DIR, Server

_BACKGROUND_TASKS = ("title_generation", "tags_generation", "follow_up_generation")
_PASSWORD = "only-for-tests"


class OpenWebUi(Server):
    _start_timeout_s = 300.0

    def __init__(self, ollama_url: str, environment: Mapping[str, str] | None = None) -> None:
        super().__init__(environment)
        self._ollama_url = ollama_url

    def _command(self) -> list[str]:
        program = INSTALL_DIR / "open-webui" / "env" / "bin" / "open-webui"
        return [str(program), "serve", "--host", "127.0.0.1", "--port", str(self.port)]

    def _environment(self) -> dict[str, str]:
        return {
            "OLLAMA_BASE_URL": self._ollama_url,
            "HOME": str(self.folder),
            "DATA_DIR": str(self.folder),
            "OFFLINE_MODE": "true",
            "ENABLE_OPENAI_API": "false",
            "ANONYMIZED_TELEMETRY": "false",
            "RAG_EMBEDDING_ENGINE": "ollama",  # or it loads a model of its own as it starts
        }

    def _ready_url(self) -> str:
        return f"{self.url}/health"


@dataclass
class Chat:
    sent_s: float = field(default_factory=time.monotonic)
    first_token_s: float | None = None  # since it was sent
    text: str = ""
    title: str = ""
    over: threading.Event = field(default_factory=threading.Event)  # with its tags and follow-ups


class Person:
    """The installation's first user."""

    def __init__(self, server: OpenWebUi, name: str = "Tester") -> None:
        self._http = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        self._url, self._name = server.url, name
        self._socket = socketio.Client()
        self._chats: dict[str, Chat] = {}

    def __enter__(self) -> Self:
        account = {"name": self._name, "email": "tester@example.com", "password": _PASSWORD}
        signed_up = self._http.post("/api/v1/auths/signup", json=account).raise_for_status().json()
        self.id, token = signed_up["id"], signed_up["token"]
        self._http.headers["Authorization"] = f"Bearer {token}"
        self._http.get("/api/models").raise_for_status()
        self._socket.on("events", self._on_event)
        self._socket.connect(
            self._url, auth={"token": token}, socketio_path="/ws/socket.io", transports=["websocket"]
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.disconnect()
        self._http.close()

    def ask(self, question: str) -> Chat:
        """Begins a new chat, and returns at once."""
        answer_id = str(uuid.uuid4())
        message = {"id": str(uuid.uuid4()), "parentId": None, "role": "user", "content": question}
        body = {
            "model": f"{MODEL}:latest",
            "stream": True,
            "messages": [{"role": "user", "content": question}],
            "session_id": self._socket.get_sid(),
            "id": answer_id,
            "parent_id": None,
            "user_message": message,
            "background_tasks": dict.fromkeys(_BACKGROUND_TASKS, True),
        }
        self._chats[answer_id] = chat = Chat()
        self._http.post("/api/chat/completions", json=body).raise_for_status()
        return chat

    def _on_event(self, event: dict[str, Any]) -> None:
        if (chat := self._chats.get(event.get("message_id", ""))) is None:
            return
        kind, data = event["data"]["type"], event["data"].get("data")
        if kind == "response:completion" and data["type"] == "response.output_text.delta":
            chat.first_token_s = chat.first_token_s or time.monotonic() - chat.sent_s
            chat.text += data["delta"]
        elif kind == "chat:title":
            chat.title = data
        elif kind == "chat:active" and not data["active"]:
            chat.over.set()
