"""Asks for one answer in each API. The official SDK parses it, with its stream helper if it has one."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import anthropic
import httpx
import ollama
import openai

_TIMEOUT_S = 600


@dataclass(frozen=True)
class Ask:
    url: str
    model: str
    question: str
    limit: int
    stream: bool = True
    tool: dict[str, Any] | None = None  # its name, description and parameters
    sampling: dict[str, Any] = field(default_factory=dict)  # by OpenAI's names
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def messages(self) -> Any:
        return [{"role": "user", "content": self.question}]


@dataclass(frozen=True)
class Answer:
    thinking: str
    text: str
    calls: list[tuple[str, Any]]  # each with its name and its arguments
    prompt_tokens: int | None
    output_tokens: int | None


def _openai(ask: Ask) -> openai.AsyncOpenAI:
    base_url = f"{ask.url}/v1"
    return openai.AsyncOpenAI(base_url=base_url, api_key="-", default_headers=ask.headers, max_retries=0)


async def chat(ask: Ask) -> Answer:
    fields: Any = {"model": ask.model, "messages": ask.messages, "max_tokens": ask.limit, **ask.sampling}
    fields |= {"tools": [{"type": "function", "function": ask.tool}]} if ask.tool else {}
    async with _openai(ask) as client:
        if ask.stream:
            async with client.chat.completions.stream(
                **fields, stream_options={"include_usage": True}
            ) as stream:
                await stream.until_done()
                reply: Any = stream.current_completion_snapshot
        else:
            reply = await client.chat.completions.create(**fields)
    message, usage = reply.choices[0].message, reply.usage
    thinking = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", "")
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
    return Answer(thinking, message.content or "", calls, usage.prompt_tokens, usage.completion_tokens)


async def completions(ask: Ask) -> Answer:
    fields: Any = {"model": ask.model, "prompt": ask.question, "max_tokens": ask.limit, **ask.sampling}
    async with _openai(ask) as client:
        if ask.stream:
            stream = await client.completions.create(
                **fields, stream=True, stream_options={"include_usage": True}
            )
            parts: list[Any] = [part async for part in stream]
        else:
            parts = [await client.completions.create(**fields)]
    text, usage = "".join(choice.text for part in parts for choice in part.choices), parts[-1].usage
    return Answer("", text, [], usage.prompt_tokens, usage.completion_tokens)


async def responses(ask: Ask, *, helper: bool = True) -> Answer:
    """The helper needs fields that llama-server's events lack, with or without a proxy."""
    fields: Any = {"model": ask.model, "input": ask.question, "max_output_tokens": ask.limit, **ask.sampling}
    fields |= {"tools": [{"type": "function", **ask.tool}]} if ask.tool else {}
    async with _openai(ask) as client:
        if not ask.stream:
            reply: Any = await client.responses.create(**fields)
        else:
            if helper:
                async with client.responses.stream(**fields) as stream:
                    events: list[Any] = [event async for event in stream]
            else:
                events = [event async for event in await client.responses.create(**fields, stream=True)]
            reply = events[-1].response
            if (
                "".join(e.delta for e in events if e.type == "response.output_text.delta")
                != reply.output_text
            ):
                raise ValueError("the deltas do not add up to the response")
    reasoning = (item for item in reply.output if item.type == "reasoning")
    thinking = "".join(part.text for item in reasoning for part in item.summary or item.content)
    calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    return Answer(thinking, reply.output_text, calls, reply.usage.input_tokens, reply.usage.output_tokens)


async def messages(ask: Ask) -> Answer:
    fields: Any = {"model": ask.model, "messages": ask.messages, "max_tokens": ask.limit}
    fields |= {"extra_body": ask.sampling, "timeout": _TIMEOUT_S}
    if tool := ask.tool:
        fields["tools"] = [{"name": tool["name"], "input_schema": tool["parameters"]}]
    client = anthropic.AsyncAnthropic(
        base_url=ask.url, api_key="-", default_headers=ask.headers, max_retries=0
    )
    async with client:
        if ask.stream:
            async with client.messages.stream(**fields) as stream:
                reply: Any = await stream.get_final_message()
        else:
            reply = await client.messages.create(**fields)
    thinking, text = (
        "".join(getattr(block, kind) for block in reply.content if block.type == kind)
        for kind in ("thinking", "text")
    )
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    prompt_tokens = reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)
    return Answer(thinking, text, calls, prompt_tokens, reply.usage.output_tokens)


async def _from_ollama(ask: Ask, method: str, **fields: Any) -> list[Any]:
    options = {"num_predict": ask.limit, **ask.sampling}
    async with ollama.AsyncClient(ask.url, headers=ask.headers) as client:
        reply = await getattr(client, method)(ask.model, **fields, stream=ask.stream, options=options)
        return [part async for part in reply] if ask.stream else [reply]


async def ollama_chat(ask: Ask) -> Answer:
    tools = [{"type": "function", "function": ask.tool}] if ask.tool else None
    parts = await _from_ollama(ask, "chat", messages=ask.messages, tools=tools)
    turns = [part.message for part in parts]
    thinking, text = ("".join(getattr(turn, key) or "" for turn in turns) for key in ("thinking", "content"))
    calls = [
        (call.function.name, call.function.arguments) for turn in turns for call in turn.tool_calls or ()
    ]
    return Answer(thinking, text, calls, parts[-1].prompt_eval_count, parts[-1].eval_count)


async def ollama_generate(ask: Ask) -> Answer:
    parts = await _from_ollama(ask, "generate", prompt=ask.question)
    thinking, text = "".join(part.thinking or "" for part in parts), "".join(part.response for part in parts)
    return Answer(thinking, text, [], parts[-1].prompt_eval_count, parts[-1].eval_count)


async def llama_completion(ask: Ask) -> Answer:
    """This API has no SDK."""
    body = {"prompt": ask.question, "n_predict": ask.limit, "stream": ask.stream, **ask.sampling}
    async with httpx.AsyncClient(timeout=_TIMEOUT_S, trust_env=False) as http:
        reply = await http.post(f"{ask.url}/completion", json=body, headers=ask.headers)
    parts = [
        json.loads(line.removeprefix(b"data:"))
        for line in reply.raise_for_status().content.splitlines()
        if line
    ]
    text = "".join(part["content"] for part in parts)
    return Answer("", text, [], parts[-1]["tokens_evaluated"], parts[-1]["tokens_predicted"])


Api = Callable[[Ask], Awaitable[Answer]]
