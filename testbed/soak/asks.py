"""The mix of requests, and of ways to give up on one."""

import random
from dataclasses import dataclass
from enum import StrEnum, auto

import orjson

from testbed.soak import script

TENANTS = ("ada", "bo", "cy", "di")
_INVENTED_SHARE = 0.1  # of requests, whose tenant is never heard of again
_PADDING = "Here is some background that matters little. " * 5000


class Leaves(StrEnum):
    NEVER = auto()
    UPLOADING = auto()
    AFTER_A_TIME = auto()
    WHEN_PAUSED = auto()


@dataclass(slots=True)
class Ask:
    number: int
    model: str = script.QUICK
    native: bool = False  # Ollama's own API, not OpenAI's
    streams: bool = True
    length_tokens: int = 8
    limit_tokens: int | None = None
    padding_chars: int = 0
    tenant: str = TENANTS[0]
    service_class: str = "standard"
    leaves: Leaves = Leaves.NEVER
    patience_s: float = 0.0

    @property
    def id(self) -> str:
        return f"soak-{self.number}"

    def expected_tokens(self) -> list[str]:
        return script.answer(self.number, self.length_tokens)[: self.limit_tokens]

    def encode(self) -> bytes:
        content = _PADDING[: self.padding_chars] + script.prompt(self.number, self.length_tokens)
        body = {
            "model": self.model,
            "stream": self.streams,
            "messages": [{"role": "user", "content": content}],
        }
        if self.limit_tokens:
            limit = self.limit_tokens
            body |= {"options": {"num_predict": limit}} if self.native else {"max_tokens": limit}
        encoded = orjson.dumps(body)
        return (
            f"POST {'/api/chat' if self.native else '/v1/chat/completions'} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"X-Request-Id: {self.id}\r\nX-Headway-Tenant: {self.tenant}\r\n"
            f"X-Headway-Class: {self.service_class}\r\nContent-Length: {len(encoded)}\r\n\r\n"
        ).encode() + encoded


def draw_ask(number: int, model: str, draw: random.Random) -> Ask:
    ask = Ask(number, model, native=draw.random() < 0.3, length_tokens=draw.randint(1, 10))
    ask.tenant = f"once-{number}" if draw.random() < _INVENTED_SHARE else draw.choice(TENANTS)
    ask.service_class = draw.choice(("interactive", "agent", "standard", "batch"))
    if model == script.QUICK:
        ask.streams = draw.random() < 0.5
        ask.padding_chars = draw.choices((0, 400, 8000, 200_000), (1700, 289, 10, 1))[0]
        ask.leaves = draw.choices(list(Leaves), (95, 1, 4, 0))[0]
        ask.patience_s = draw.choice((0, draw.uniform(0, 0.02)))
    else:
        ask.streams = draw.random() < 0.85
        if draw.random() < 0.4:
            ask.length_tokens, ask.service_class = draw.randint(35, 55), draw.choice(("standard", "batch"))
        ask.leaves = draw.choices(list(Leaves), (50, 2, 23, 25))[0]
        ask.patience_s = draw.expovariate(1)
    if draw.random() < 0.2:
        ask.limit_tokens = draw.randint(ask.length_tokens // 2 + 1, ask.length_tokens + 2)
    return ask
