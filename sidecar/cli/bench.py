"""`headway bench`: replay a workload against endpoints, and compare the runs."""

import asyncio
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import click
import httpx
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sidecar.cli.option_types import OUTPUT_FILE, require_above_zero
from sidecar.cli.outputs import refuse_to_overwrite
from sidecar.errors import BadInput
from sidecar.http.open_files import allow_many_connections
from sidecar.text import printable
from sidecar.tools.bench import comparison
from sidecar.tools.bench.agents import bundled_agents, uncached
from sidecar.tools.bench.apis import APIS
from sidecar.tools.bench.endpoint import Endpoint, EndpointError
from sidecar.tools.bench.replay import replay, warm_up, with_models
from sidecar.tools.bench.runs import Run, export_rows, load_runs, save_runs
from sidecar.tools.bench.workload import (
    Body,
    Request,
    Script,
    agent_runs,
    bundled_bodies,
    fingerprint,
    plan,
    read_scripts,
)

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([ -~]*)", re.ASCII)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_MAX_PORT = 65535
_MAX_TOKENS = 10**9
_DEFAULT_COUNT = 40


@click.command("bench", context_settings={"show_default": True})
@click.argument("saved", metavar="[SAVED]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--url", "urls", metavar="URL", multiple=True, help="An endpoint. Repeat to compare several.")
@click.option("--workload", "workload_file", metavar="FILE", help="JSON or CSV requests.  [default: bundled]")
@click.option("--agents", is_flag=True, help="Send the built-in agents' runs instead.")
@click.option(
    "--requests",
    "count",
    type=click.IntRange(min=1),
    help="How many to send; an agent's run counts as one.  [default: 40, or all of a file with runs]",
)
@click.option(
    "--rate", type=float, callback=require_above_zero, help="Poisson arrivals a second.  [default: a burst]"
)
@click.option("--seed", type=int, default=0, help="Decides the requests, their order and their times.")
@click.option("--max-tokens", type=click.IntRange(1, _MAX_TOKENS), help="One token limit for every request.")
@click.option("--model", metavar="NAME", help="[default: each body's own, or the first that is listed]")
@click.option("--api", type=click.Choice(list(APIS)), default="openai", help="The chat API to speak.")
@click.option("--key", metavar="KEY", envvar="HEADWAY_BENCH_KEY", show_envvar=True, help="A bearer token.")
@click.option("--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="An extra request header.")
@click.option(
    "--timeout", type=float, callback=require_above_zero, default=1800, help="Longest silence, in seconds."
)
@click.option("--save", "save_file", type=OUTPUT_FILE, help="Keep the runs, to compare them later.")
@click.option("--rows", "rows_file", type=OUTPUT_FILE, help="Write a CSV row for each request.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(
    saved: tuple[Path, ...],
    urls: tuple[str, ...],
    workload_file: str | None,
    agents: bool,
    count: int | None,
    rate: float | None,
    seed: int,
    max_tokens: int | None,
    model: str | None,
    api: str,
    key: str | None,
    headers: tuple[str, ...],
    timeout: float,
    save_file: Path | None,
    rows_file: Path | None,
    as_json: bool,
) -> None:
    """Replay a workload against each --url in turn, and compare the runs.

    SAVED files come from --save. Their runs are listed first, and the first run is the baseline.
    """
    if not saved and not urls:
        raise BadInput("nothing to do: give --url URL, or a file of saved runs")
    if agents and workload_file:
        raise BadInput("--agents and --workload are both set; choose one")
    extra_headers = _parse_headers(headers, key)
    endpoints = [Endpoint(_checked_url(url), model, api, extra_headers, timeout) for url in urls]
    inputs = [Path(workload_file)] if workload_file else []
    _check_output(save_file, keep=inputs)
    _check_output(rows_file, keep=[*inputs, *saved, *filter(None, [save_file])])

    runs = [run for path in saved for run in load_runs(path)]
    if len({run.workload for run in runs}) > 1:
        raise BadInput("the saved runs are of different workloads, so they cannot be compared")
    workload: list[Request] = []
    if endpoints:
        population, count = _population(workload_file, agents, count, seed)
        workload = plan(population, count, seed=seed, rate_per_s=rate, max_tokens=max_tokens)
        if runs and runs[0].workload != fingerprint(workload):
            raise BadInput(
                "the saved runs are of another workload: "
                "give the same --workload or --agents, --requests, --rate, --seed and --max-tokens"
            )

    allow_many_connections()
    try:
        for endpoint in endpoints[1:]:  # find a mistake now, not after the first run
            asyncio.run(warm_up(endpoint, workload))
        for endpoint in endpoints:
            runs.append(asyncio.run(_measure(endpoint, workload, agents)))
    except EndpointError as error:
        raise click.ClickException(printable(f"{endpoint.name}: {error}")) from error
    finally:
        if runs:  # finished runs survive a later failure, or Ctrl-C
            _report(runs, as_json, save_file, rows_file)
    if any(all(row.error for row in run.rows) for run in runs):
        raise click.ClickException("a run completed no request")


def _population(
    workload_file: str | None, agents: bool, count: int | None, seed: int
) -> tuple[Sequence[Body | Script], int]:
    """What to draw from, and how many. A run that was sent twice would find its prompts cached."""
    if workload_file:
        scripts = read_scripts(workload_file)
        return scripts, count or (len(scripts) if any(each.is_run for each in scripts) else _DEFAULT_COUNT)
    count = count or _DEFAULT_COUNT
    return bundled_agents(count, seed) if agents else bundled_bodies(), count


async def _measure(endpoint: Endpoint, workload: Sequence[Request], agents: bool) -> Run:
    models = sorted({str(body["model"]) for body in await with_models(endpoint, workload)})
    await warm_up(endpoint, workload)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,  # drawing competes with timing
    ) as progress:
        bar = progress.add_task(printable(endpoint.name), total=len(workload))
        rows = await replay(
            endpoint, uncached(workload) if agents else workload, lambda _: progress.advance(bar)
        )
    return Run(endpoint.name, models, fingerprint(workload), rows, agent_runs(workload))


def _report(runs: Sequence[Run], as_json: bool, save_file: Path | None, rows_file: Path | None) -> None:
    try:
        if save_file:
            save_runs(save_file, runs)
        if rows_file:
            export_rows(rows_file, runs)
    finally:  # a full disk must not cost the report, nor a closed pipe the files
        if as_json:
            click.echo(comparison.as_json(runs))
        else:
            comparison.print_tables(runs, Console())


def _checked_url(url: str) -> str:
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) <= _MAX_PORT:
            return url
    raise BadInput(f"--url must look like http://HOST:PORT, not {printable(url.rpartition('@')[2])}")


def _parse_headers(headers: Sequence[str], key: str | None) -> dict[str, str]:
    """The errors quote no value, since it may be a secret."""
    parsed = {}
    if key := (key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise BadInput("--key must be printable ASCII")
        parsed["authorization"] = f"Bearer {key}"
    for header in headers:
        if not (match := _HEADER.fullmatch(header.strip())):
            raise BadInput("--header must look like 'Name: value', in printable ASCII")
        if (name := match[1].lower()) in _FRAMING_HEADERS:
            raise BadInput(f"--header cannot set {name}, which follows from each body")
        parsed[name] = match[2]
    return parsed


def _check_output(path: Path | None, keep: Sequence[Path]) -> None:
    """Before the runs, so that no measurement is lost to a mistyped name."""
    if path is None:
        return
    refuse_to_overwrite(path, keep)
    if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise BadInput(f"{printable(str(path))}: its folder is missing or cannot be written to")
