"""Two agents with long prompts, and some chat, on one real Ollama slot: directly, and through Headway.

Each agent sends its whole conversation at every step, after a short pause for its tool. Both sides get the
same requests at the same time, each on its own Ollama with one thread, so this takes two cores.
"""

import asyncio
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import click
import httpx

from testbed import servers

MODEL = "smol"
_WORDS = ("index", "cache", "parser", "socket", "buffer", "token", "queue", "thread", "record", "schema")
_QUESTIONS = ("What is the capital of Peru?", "Name a prime number.", "What colour is a lemon?")
_STEP_TOKENS, _TOOL_S, _CHAT_GAP_S = 24, 0.3, 12.0


async def _ask(http: httpx.AsyncClient, messages: list[dict[str, str]]) -> str:
    options = {"temperature": 0, "num_predict": _STEP_TOKENS}
    response = await http.post(
        "/api/chat", json={"model": MODEL, "messages": messages, "options": options, "stream": False}
    )
    return str(response.raise_for_status().json()["message"]["content"])


async def _agent(http: httpx.AsyncClient, seed: int, steps: int, prompt_words: int) -> None:
    rng = random.Random(seed)
    messages = [
        {"role": "user", "content": f"Review log {seed}: {' '.join(rng.choices(_WORDS, k=prompt_words))}"}
    ]
    for _ in range(steps):
        messages.append({"role": "assistant", "content": await _ask(http, messages)})
        await asyncio.sleep(_TOOL_S)
        messages.append({"role": "user", "content": f"The tool found: {' '.join(rng.choices(_WORDS, k=20))}"})


async def _traffic(url: str, steps: int, prompt_words: int) -> dict[str, float]:
    """When each agent and each chat question is done, in seconds from the start."""
    began_s = time.monotonic()
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:

        async def agent(seed: int) -> tuple[str, float]:
            await _agent(http, seed, steps, prompt_words)
            return f"agent {seed}", time.monotonic() - began_s

        async def question(number: int, text: str) -> tuple[str, float]:
            await asyncio.sleep(number * _CHAT_GAP_S)
            await _ask(http, [{"role": "user", "content": text}])
            return f"chat sent at {number * _CHAT_GAP_S:.0f} s", time.monotonic() - began_s

        chat = (question(number, text) for number, text in enumerate(_QUESTIONS, 1))
        return dict(await asyncio.gather(agent(1), agent(2), *chat))


def _run(proxied: bool, steps: int, prompt_words: int) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        ollama = stack.enter_context(servers.Ollama(slots=1))
        ollama.load(MODEL)
        front = stack.enter_context(servers.Headway(ollama.url)) if proxied else ollama
        return asyncio.run(_traffic(front.url, steps, prompt_words))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--steps", type=click.IntRange(min=1), default=6)
@click.option("--prompt-words", type=click.IntRange(min=1), default=700)
def main(steps: int, prompt_words: int) -> None:
    if not servers.are_installed():
        raise click.ClickException(servers.NOT_INSTALLED)
    with ThreadPoolExecutor() as pool:
        direct, headway = pool.map(lambda proxied: _run(proxied, steps, prompt_words), (False, True))
    click.echo(f"{'finished after, s':<22}{'direct':>8}{'headway':>9}")
    for name in direct:
        click.echo(f"{name:<22}{direct[name]:8.1f}{headway[name]:9.1f}")


if __name__ == "__main__":
    main()
