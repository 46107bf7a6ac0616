"""Real Open WebUI, a real coding agent and a batch script share one slot of real Ollama.

The same work is done directly, and through Headway with no configuration.
"""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import click
import openai

from testbed import clients
from testbed.clients.agents import AGENTS, run_agent
from testbed.clients.model import ENDLESS, LAST_WORD, MODEL, TITLE, create_model
from testbed.clients.open_webui import Chat, OpenWebUi, Person
from testbed.servers import Headway, Ollama

_TOOL_CALLS, _CHATS, _CHAT_EVERY_S = 8, 6, 15.0
_DOCUMENTS, _SUMMARY_TOKENS = 40, 1000
_TIMEOUT_S = 1800.0
_GOALS = {"Chat's first token, median": 0.1, "The agent's run": 1.0, "The whole workload": 1.05}


@dataclass(frozen=True)
class Times:
    """In seconds."""

    alone: float  # a chat's first token, on the idle server
    first_tokens: list[float]
    agent: float
    script: float
    whole: float

    def by_name(self) -> dict[str, float]:
        return {
            "Chat's first token, median": statistics.median(self.first_tokens),
            "Chat's first token, slowest": max(self.first_tokens),
            "Chat's first token on the idle server": self.alone,
            "The agent's run": self.agent,
            "The script": self.script,
            "The whole workload": self.whole,
        }


def _run_script(url: str, workers: int) -> None:
    def summarise(number: int) -> None:
        document = f"Report {number}. " + "Sales rose in the north, and fell in the south. " * 40
        reply = client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "system", "content": ENDLESS}, {"role": "user", "content": document}],
            max_tokens=_SUMMARY_TOKENS,
        )
        if not (reply.usage and reply.usage.completion_tokens == _SUMMARY_TOKENS):
            raise click.ClickException(f"a summary was cut short: {reply.usage}")

    with openai.OpenAI(base_url=f"{url}/v1", api_key="ollama") as client, ThreadPoolExecutor(workers) as pool:
        list(pool.map(summarise, range(_DOCUMENTS)))


def _first_token_s(chat: Chat) -> float:
    if not (chat.over.wait(_TIMEOUT_S) and chat.first_token_s and chat.text.endswith(LAST_WORD)):
        raise click.ClickException("a chat was not answered")
    return chat.first_token_s


def _measure(agent: str, workers: int, *, proxied: bool, thin: bool) -> Times:
    with contextlib.ExitStack() as stack:
        create_model(ollama := stack.enter_context(Ollama()), calls=_TOOL_CALLS, thin=thin)
        ollama.load(MODEL)
        url = stack.enter_context(Headway(ollama.url)).url if proxied else ollama.url
        person = stack.enter_context(Person(stack.enter_context(OpenWebUi(url))))
        alone_s = _first_token_s(person.ask("Are you there?"))
        pool, began_s = stack.enter_context(ThreadPoolExecutor()), time.monotonic()

        def time_script() -> float:
            _run_script(url, workers)
            return time.monotonic() - began_s

        def time_agent() -> float:
            if LAST_WORD not in run_agent(agent, url, _TIMEOUT_S):
                raise click.ClickException("the agent did not finish")
            return time.monotonic() - began_s

        script, run, chats = pool.submit(time_script), pool.submit(time_agent), []
        for number in range(1, _CHATS + 1):
            time.sleep(max(began_s + number * _CHAT_EVERY_S - time.monotonic(), 0))
            chats.append(person.ask(f"What is the capital of country number {number}?"))
        first_tokens, agent_s, script_s = list(map(_first_token_s, chats)), run.result(), script.result()
        while any(chat.title != TITLE for chat in chats) and time.monotonic() < began_s + _TIMEOUT_S:
            time.sleep(0.05)
        return Times(alone_s, first_tokens, agent_s, script_s, time.monotonic() - began_s)


@click.command(help=__doc__)
@click.option("--agent", type=click.Choice(list(AGENTS)), default="opencode")
@click.option("--workers", type=click.IntRange(min=1), default=4, help="The script's requests in flight.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--slow-prefill", is_flag=True, help="Give the model SmolLM2's full attention.")
def main(agent: str, workers: int, rounds: int, slow_prefill: bool) -> None:
    if not clients.are_installed():
        raise click.ClickException(clients.NOT_INSTALLED)
    sides: dict[bool, list[dict[str, float]]] = {False: [], True: []}
    for number in range(rounds):
        for proxied in sorted(sides, reverse=number % 2 == 1):  # so that drift favours neither
            sides[proxied].append(_measure(agent, workers, proxied=proxied, thin=not slow_prefill).by_name())
    click.echo("| | Direct, s | Through Headway, s | Ratio | Range | Goal |\n|---|--:|--:|--:|--:|--:|")
    for name in sides[False][0]:
        direct, through = ([each[name] for each in side] for side in sides.values())
        ratios = [ours / theirs for ours, theirs in zip(through, direct, strict=True)]
        medians = f"{statistics.median(direct):.1f} | {statistics.median(through):.1f}"
        spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        click.echo(f"| {name} | {medians} | {spread} | {_GOALS.get(name, '')} |")


if __name__ == "__main__":
    main()
