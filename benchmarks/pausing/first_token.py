"""A question arrives early in a long answer, directly and through Headway with its default settings."""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import click
import httpx

from testbed import sdks, servers
from testbed.pausing import ESSAY, QUESTION
from testbed.scripted_model import GO_TEMPLATE, JINJA_TEMPLATE, TOOL

MAX_RATIO = 0.1
HEADING = (
    "| Engine | The long request | First token, direct | Through Headway | Ratio | Its usage |\n"
    "|---|---|--:|--:|--:|---|"
)
_ARRIVAL_SHARE = 0.05  # of the long answer's tokens, at the speed that a first answer showed
_TRIES = 8  # for the model to write up to its limit
# SmolLM2's own templates take no tools. These do, and leave out the thinking, which it cannot do.
_GO_TEMPLATE = re.sub(r"{{ if .Thinking }}.*?{{ end }}", "", GO_TEMPLATE, flags=re.DOTALL)
_JINJA_TEMPLATE = re.sub(r"{%- if m.reasoning_content %}.*?{% endif %}\n", "", JINJA_TEMPLATE)

Shape = tuple[sdks.Api, dict[str, Any]]
_COMMON: dict[str, Shape] = {
    "Streamed chat": (sdks.chat, {}),
    "With tools": (sdks.chat, {"tool": TOOL}),
    "Temperature 0": (sdks.chat, {"sampling": {"temperature": 0}}),
    "With a stop string": (sdks.chat, {"sampling": {"stop": ["THE END"]}}),
    "Unstreamed chat": (sdks.chat, {"stream": False}),
    "`/v1/messages`": (sdks.messages, {}),
}


@dataclass(frozen=True)
class Setup:
    start: Callable[[], contextlib.AbstractContextManager[servers.Server]]
    limit_tokens: int
    shapes: dict[str, Shape]


@contextlib.contextmanager
def _ollama() -> Iterator[servers.Server]:
    with servers.Ollama() as server:
        server.create("smol", f'FROM smol\nTEMPLATE """{_GO_TEMPLATE}"""')
        yield server


ENGINES = {
    "ollama": Setup(
        _ollama,
        800,
        _COMMON
        | {
            "`/v1/responses`": (sdks.responses, {}),
            "Unstreamed `/api/chat`": (sdks.ollama_chat, {"stream": False}),
            "`/api/generate`": (sdks.ollama_generate, {}),
        },
    ),
    "llama-server": Setup(
        functools.partial(servers.LlamaServer, flags=["--jinja", "--chat-template", _JINJA_TEMPLATE]),
        400,  # it is slower
        _COMMON
        | {
            "`/v1/responses`": (functools.partial(sdks.responses, helper=False), {}),
            "Unstreamed `/completion`": (sdks.llama_completion, {"stream": False}),
            "`/v1/completions`": (sdks.completions, {}),
        },
    ),
}
_PROMPT_APIS = sdks.llama_completion, sdks.completions


@dataclass(frozen=True)
class Row:
    engine: str
    shape: str
    direct_s: float
    headway_s: float
    has_right_usage: bool

    @property
    def passes(self) -> bool:
        return self.has_right_usage and self.headway_s <= MAX_RATIO * self.direct_s

    def __str__(self) -> str:
        times = f"{self.direct_s:.1f} s | {self.headway_s:.2f} s | {self.headway_s / self.direct_s:.3f}"
        return f"| {self.engine} | {self.shape} | {times} | {'right' if self.has_right_usage else 'WRONG'} |"


def compare(engine: str) -> Iterator[Row]:
    setup = ENGINES[engine]
    with setup.start() as direct, setup.start() as behind, servers.Headway(behind.url) as headway:
        urls = direct.url, headway.url
        with ThreadPoolExecutor() as pool:
            token_s = max(pool.map(lambda url: asyncio.run(_token_s(url)), urls))
            for name, shape in setup.shapes.items():
                measure = functools.partial(_measure, shape, setup.limit_tokens, token_s)
                (direct_s, expected), (headway_s, answer) = pool.map(measure, urls)
                usages = {(each.prompt_tokens, each.output_tokens) for each in (expected, answer)}
                yield Row(engine, name, direct_s, headway_s, len(usages) == 1)


async def _token_s(url: str) -> float:
    """The first answer loads the model."""
    ask = sdks.Ask(url, "smol", ESSAY[0]["content"], 32)
    await sdks.chat(ask)
    began_s = time.monotonic()
    await sdks.chat(ask)
    return (time.monotonic() - began_s) / ask.limit


def _measure(shape: Shape, limit_tokens: int, token_s: float, url: str) -> tuple[float, sdks.Answer]:
    """The model may end its essay early, and then there is no long answer to wait for."""
    (api, fields), question = shape, ESSAY[0]["content"]
    if api in _PROMPT_APIS:
        question = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    ask = sdks.Ask(url, "smol", question, limit_tokens, **fields)

    async def once() -> tuple[float, sdks.Answer]:
        await api(
            sdks.Ask(url, "smol", question, 1, **fields)
        )  # so that the question comes after the prefill
        return await asyncio.gather(_first_token_s(url, _ARRIVAL_SHARE * limit_tokens * token_s), api(ask))

    for _ in range(_TRIES):
        first_token_s, answer = asyncio.run(once())
        if (answer.output_tokens or 0) >= limit_tokens:
            return first_token_s, answer
    raise click.ClickException(f"the model wrote no answer of {limit_tokens} tokens in {_TRIES} tries")


async def _first_token_s(url: str, after_s: float) -> float:
    body = {"model": "smol", "messages": QUESTION, "max_tokens": 4, "stream": True}
    async with httpx.AsyncClient(timeout=300, trust_env=False) as http:
        await asyncio.sleep(after_s)
        began_s = time.monotonic()
        async with http.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
            lines = response.raise_for_status().aiter_lines()
            times_s = [time.monotonic() async for line in lines if '"content":"' in line]
    return times_s[0] - began_s
