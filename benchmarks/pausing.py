"""Pausing and resuming on real Ollama and llama-server, with one slot and greedy sampling.

`seams` pauses each of many real prompts at a random point, and compares the answer with an unpaused one.
A tap between Headway and the engine records what was really sent. `first-token` times a short request that
arrives early in an 800-token answer. Each part runs two engines at once, on one thread each.
"""

import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import httpx

from benchmarks.conversations import read_conversations, shuffled_prompts
from benchmarks.tap import tap
from testbed import servers
from testbed.pausing import ESSAY, QUESTION

Messages = list[dict[str, str]]

_CUT_POINT_TOKENS, _LATEST_CUT_FRAME, _RESTART_CHARS = 112, 30, 24
_ESSAY_TOKENS, _ARRIVAL_FRAME = 800, 40


@dataclass
class Answer:
    text: str = ""
    first_token_s: float = 0.0
    usage: tuple[int, int] = (0, 0)
    pieces: list[str] = field(default_factory=list)


async def ask(
    http: httpx.AsyncClient,
    url: str,
    messages: Messages,
    limit: int,
    headers: dict[str, str] | None = None,
    on_piece: Callable[[int], None] = lambda count: None,
) -> Answer:
    """`url` ends in either API's chat path."""
    body: dict[str, Any] = {"model": "smol", "messages": messages, "stream": True}
    if url.endswith("/api/chat"):
        body["options"] = {"temperature": 0, "num_predict": limit}
    else:
        body |= {"temperature": 0, "max_tokens": limit, "stream_options": {"include_usage": True}}
    answer, began_s = Answer(), time.monotonic()
    async with http.stream("POST", url, json=body, headers=headers) as response:
        async for line in response.raise_for_status().aiter_lines():
            if not (line := line.removeprefix("data: ")).startswith("{"):
                continue
            event = json.loads(line)
            if "error" in event:
                raise click.ClickException(f"the stream failed: {event['error']}")
            if piece := (event.get("message") or (event["choices"] or [{}])[0].get("delta", {})).get(
                "content"
            ):
                answer.first_token_s = answer.first_token_s or time.monotonic() - began_s
                answer.pieces.append(piece)
                on_piece(len(answer.pieces))
            if event.get("done"):
                answer.usage = event["prompt_eval_count"], event["eval_count"]
            elif usage := event.get("usage"):
                answer.usage = usage["prompt_tokens"], usage["completion_tokens"]
    answer.text = "".join(answer.pieces)
    return answer


async def ask_with_interruption(
    http: httpx.AsyncClient, url: str, messages: Messages, limit: int, at_frame: int, headers: dict[str, str]
) -> tuple[Answer, Answer]:
    """The long answer, and that of a short question sent after `at_frame` pieces of it."""
    reached = asyncio.Event()
    long = asyncio.create_task(
        ask(http, url, messages, limit, headers, lambda n: reached.set() if n == at_frame else None)
    )
    long.add_done_callback(lambda _: reached.set())
    await reached.wait()
    short = await ask(http, url, QUESTION, 4)
    return await long, short


async def render(http: httpx.AsyncClient, engine: servers.Server, messages: Messages) -> str:
    body = {"model": "smol", "messages": messages, "stream": False, "_debug_render_only": True}
    if isinstance(engine, servers.Ollama):
        return str(
            (await http.post(f"{engine.url}/api/chat", json=body)).json()["_debug_info"]["rendered_template"]
        )
    return str((await http.post(f"{engine.url}/apply-template", json=body)).json()["prompt"])


async def _compare_cuts(
    engine: servers.Server, paths: Sequence[str], prompts: Sequence[Messages], wanted: int
) -> Counter[str]:
    rng, counts, bodies = random.Random(0), Counter[str](), list[dict[str, Any]]()
    # llama-server closes a connection after a stream, without saying so.
    http = httpx.AsyncClient(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
    async with http, tap(engine.port, bodies) as tap_url:
        headway = servers.Headway(
            tap_url,
            flags=["--slots", "1", "--predictor", "testbed.pausing:AlwaysLong"],
            environment={"PYTHONPATH": str(Path(__file__).parents[1])},
        )
        with contextlib.ExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, headway)  # its probes need the tap to be running
            for number, messages in enumerate(prompts):
                if counts["paused"] == wanted:
                    break
                bodies.clear()
                counts["tried"] += 1
                path, at_frame = paths[number % len(paths)], rng.randint(1, _LATEST_CUT_FRAME)
                batch = {"X-Headway-Class": "batch"}
                paused, _ = await ask_with_interruption(
                    http, headway.url + path, messages, _CUT_POINT_TOKENS, at_frame, batch
                )
                attempts = [
                    body["messages"]
                    for body in bodies
                    if body.get("stream") and body["messages"][:-1] == messages
                ]
                # llama-server's render calls look like attempts; the real one is the last.
                if not attempts or not any(record["pauses"] for record in headway.records()[-2:]):
                    continue
                sent = attempts[-1][-1]["content"]
                whole = await ask(http, engine.url + path, messages, _CUT_POINT_TOKENS)
                rendered = (
                    await render(http, engine, attempts[-1]) == await render(http, engine, messages) + sent
                )
                counts.update(_findings(paused, whole, sent, rendered))
                click.echo(
                    f"{type(engine).__name__}: {counts['paused']} of {counts['tried']} paused", err=True
                )
    return counts


def _findings(paused: Answer, whole: Answer, sent: str, rendered: bool) -> dict[str, bool]:
    rest, expected_rest = paused.text.removeprefix(sent), whole.text.removeprefix(sent)
    opening = sent[:_RESTART_CHARS]
    same_so_far = whole.text.startswith(sent)
    if same_so_far and rest[:1] != expected_rest[:1]:
        click.echo(f"  differs at the cut point: {sent[-30:]!r} + {rest[:30]!r}, not {expected_rest[:30]!r}")
    return {
        "paused": True,
        "rendered as the original plus the text sent": rendered and paused.text.startswith(sent),
        "restarted": rest.lstrip().startswith(opening) and not expected_rest.lstrip().startswith(opening),
        "cut after whitespace": sent[-1].isspace(),
        "identical to the unpaused answer": paused.text == whole.text,
        "same prompt tokens": paused.usage[0] == whole.usage[0],
        "over the token limit": paused.usage[1] > _CUT_POINT_TOKENS,
        "identical, but with other usage": paused.text == whole.text and paused.usage != whole.usage,
    }


@click.group(help=__doc__)
def main() -> None:
    if not servers.are_installed():
        raise click.ClickException(servers.NOT_INSTALLED)


@main.command()
@click.argument("data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--prompts", "wanted", type=click.IntRange(min=1), default=50, help="Paused, on each engine.")
def seams(data_dir: Path, wanted: int) -> None:
    prompts = [prompt.messages for prompt in shuffled_prompts(read_conversations(data_dir), 250, seed=0)]

    def run(engine: servers.Server, paths: Sequence[str]) -> Counter[str]:
        with engine:
            return asyncio.run(_compare_cuts(engine, paths, prompts, wanted))

    with ThreadPoolExecutor() as pool:
        chat = "/v1/chat/completions"
        ollama, llama = pool.map(
            run, (servers.Ollama(), servers.LlamaServer()), (("/api/chat", chat), (chat,))
        )
    click.echo(f"{'':<46}{'Ollama':>8}{'llama-server':>14}")
    for name in ollama:
        click.echo(f"{name:<46}{ollama[name]:>8}{llama[name]:>14}")


@main.command("first-token")
@click.option("--repeats", type=click.IntRange(min=1), default=3)
def first_token(repeats: int) -> None:
    async def once(url: str) -> tuple[Answer, Answer]:
        async with httpx.AsyncClient(timeout=300, trust_env=False) as http:
            return await ask_with_interruption(
                http, f"{url}/api/chat", ESSAY, _ESSAY_TOKENS, _ARRIVAL_FRAME, {}
            )

    def run(proxied: bool) -> list[tuple[Answer, Answer]]:
        with contextlib.ExitStack() as stack:
            ollama = stack.enter_context(servers.Ollama())
            ollama.load("smol")
            front = stack.enter_context(servers.Headway(ollama.url)) if proxied else ollama
            return [asyncio.run(once(front.url)) for _ in range(repeats)]

    with ThreadPoolExecutor() as pool:
        sides = dict(zip(("direct", "headway"), pool.map(run, (False, True)), strict=True))
    for side, runs in sides.items():
        click.echo(
            f"{side:<8}"
            + "; ".join(f"{short.first_token_s:.2f} s into {long.usage[1]} tokens" for long, short in runs)
        )
    direct_s, headway_s = (
        statistics.median(short.first_token_s for _, short in runs) for runs in sides.values()
    )
    click.echo(f"median first token: {headway_s / direct_s:.3f} of direct (target <= 0.10)")


if __name__ == "__main__":
    main()
