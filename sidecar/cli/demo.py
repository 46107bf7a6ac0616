"""`headway demo`: the proxy with sample traffic, on a local Ollama or else on the simulated engine."""

import asyncio
import contextlib
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from sidecar.app import Headway, run
from sidecar.cli.options import proxy_options, settings_from
from sidecar.config import Settings
from sidecar.errors import BadInput
from sidecar.text import printable
from sidecar.tools.bench.endpoint import Endpoint, EndpointError
from sidecar.tools.demo import stages
from sidecar.tools.demo.narration import Narrator
from sidecar.tools.demo.traffic import TENANTS, Traffic


@click.command("demo")
@click.option("--simulated", is_flag=True, help="Use the simulated engine without looking for Ollama.")
@click.option("--fleet", is_flag=True, help="Use several simulated vLLM servers, with a prefill worker.")
@click.option("--duration", "duration_s", type=float, metavar="SECONDS", help="Stop after this much traffic.")
@proxy_options
def command(simulated: bool, fleet: bool, duration_s: float | None, **flags: Any) -> None:
    """Run the proxy and its dashboard with sample traffic: chat, an agent and a batch flood.

    It uses the Ollama at --backend if that has a chat model, and otherwise a simulated engine.
    """
    if duration_s is not None and not duration_s > 0:
        raise BadInput(f"--duration must be above zero, not {duration_s}")
    simulated |= fleet
    if simulated and flags["backend"]:
        raise BadInput(f"{'--fleet' if fleet else '--simulated'} and --backend are both given; choose one")
    if flags["state_dir"]:
        raise BadInput("the demo keeps nothing that it learns, so it takes no --state-dir")
    settings = settings_from(flags)
    if not simulated and len(settings.backends) > 1:
        raise BadInput("the demo runs on one backend; name it with --backend")
    if any(each.keys for each in settings.tenants) and settings.anonymous is None:
        raise BadInput("the demo's tenants have no keys, and the configuration requires them; leave it out")
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        # Sample traffic must not teach the user's own proxy.
        with tempfile.TemporaryDirectory(prefix="headway-demo-") as scratch:
            settings = settings.model_copy(update={"state_dir": Path(scratch)})
            run(_demo(settings, simulated, fleet, duration_s, console))
    except EndpointError as error:
        raise click.ClickException(f"the model does not answer ({error}); try --simulated") from None
    console.print("\nStopped. To put Headway in front of your own server: headway serve --backend URL")


async def _demo(
    settings: Settings, simulated: bool, fleet: bool, duration_s: float | None, console: Console
) -> None:
    narrator = Narrator(console)
    local = None if simulated else settings.backends[0]
    listed = {each.name for each in settings.tenants}
    tenants = [*settings.tenants, *(each for each in TENANTS if each.name not in listed)]
    with _stop_signal() as stop:
        async with (
            stages.fleet(narrator) if fleet else stages.one_backend(local) as stage,
            Headway(
                settings.model_copy(update={"backends": stage.backends, "tenants": tenants}), narrator.settled
            ) as headway,
        ):
            console.print(f"Dashboard  {headway.admin_url}/", style="bold")
            console.print(f"Backend    {printable(stage.description)}")
            console.print(
                f"Proxy      {headway.url}  (model {printable(stage.model)}, policy {settings.policy})"
            )
            console.print(f"Terminal   headway top --admin {headway.admin_url}")
            console.print("Press Ctrl-C to stop.\n")

            endpoint = Endpoint(headway.url, stage.model, stage.api)
            traffic = asyncio.create_task(Traffic(endpoint, stage.load, narrator).run())
            traffic.add_done_callback(lambda _: stop.set())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), duration_s)
            traffic.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await traffic


@contextlib.contextmanager
def _stop_signal() -> Iterator[asyncio.Event]:
    """Unlike `serve`, the demo does not drain: nobody wants to wait for sample essays."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    previous = {
        number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
