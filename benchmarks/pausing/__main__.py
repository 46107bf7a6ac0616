"""Pausing and resuming on real Ollama and llama-server, with one slot.

Each command runs two engines at once, on one thread each.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from benchmarks.conversations import read_conversations, shuffled_prompts
from benchmarks.pausing import first_token, greedy
from testbed import servers


@click.group(help=__doc__)
def main() -> None:
    if not servers.are_installed():
        raise click.ClickException(servers.NOT_INSTALLED)


@main.command("first-token")
@click.option("--engine", "engines", type=click.Choice(list(first_token.ENGINES)), multiple=True)
def time_first_tokens(engines: Sequence[str]) -> None:
    """Times a question that arrives early in a long answer, for each shape of request."""
    click.echo(first_token.HEADING)
    passes = True
    for name in engines or first_token.ENGINES:
        for row in first_token.compare(name):
            click.echo(row)
            passes &= row.passes
    if not passes:
        raise click.ClickException(f"a ratio is above {first_token.MAX_RATIO}, or an answer's usage is wrong")


@main.command("greedy")
@click.argument("data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--prompts", "wanted", type=click.IntRange(min=1), default=50, help="Paused, on each engine.")
def compare_greedy_answers(data_dir: Path, wanted: int) -> None:
    """Compares paused answers at temperature 0 with unpaused ones, and those with each other."""
    prompts = [prompt.messages for prompt in shuffled_prompts(read_conversations(data_dir), 250, seed=0)]
    with ThreadPoolExecutor() as pool:
        engines = servers.Ollama(), servers.LlamaServer()
        ollama, llama = pool.map(lambda engine: greedy.compare(engine, prompts, wanted), engines)
    click.echo("| | Ollama | llama-server |\n|---|--:|--:|")
    for name in ollama:
        click.echo(f"| {name} | {ollama[name]} | {llama[name]} |")


if __name__ == "__main__":
    main()
