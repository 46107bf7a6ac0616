"""Runs simulated vLLM servers on loopback until interrupted, and prints the URL of each."""

import asyncio
import contextlib
from collections.abc import Sequence

import click

from policies.simulation.batching_engine import BatchingSpec
from sidecar.tools.demo.server import MODEL, SimulatedServer

_DEFAULT = BatchingSpec()
_COUNT = click.IntRange(min=1)


async def _serve(spec: BatchingSpec, model: str, ports: Sequence[int]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        for port in ports:
            server = await stack.enter_async_context(SimulatedServer(spec, [model], port))
            click.echo(server.url)
        await asyncio.Event().wait()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--engines", type=_COUNT, default=1, help="How many; at least one for each --port.")
@click.option("--port", "ports", type=click.IntRange(1, 65535), multiple=True, help="Default: free ones.")
@click.option("--model", default=MODEL, help="The name to serve.")
@click.option("--speed", default=1.0, help="Relative to Llama-3.1-8B on an H100.")
@click.option("--kv-tokens", type=_COUNT, default=_DEFAULT.kv_tokens)
@click.option("--max-running", type=_COUNT, default=_DEFAULT.max_running)
@click.option("--max-adapters", type=_COUNT, default=_DEFAULT.max_adapters)
def main(
    engines: int,
    ports: tuple[int, ...],
    model: str,
    speed: float,
    kv_tokens: int,
    max_running: int,
    max_adapters: int,
) -> None:
    try:
        spec = BatchingSpec(max_running, kv_tokens=kv_tokens, max_adapters=max_adapters).scaled(speed)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    try:
        asyncio.run(_serve(spec, model, [*ports, *[0] * (engines - len(ports))]))
    except OSError as error:
        raise click.ClickException(f"cannot listen: {error}") from error


if __name__ == "__main__":
    main()
