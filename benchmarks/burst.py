"""Bursts of real prompts on a real engine: directly, and through Headway with default flags.

Both sides do the same work. Each run has a new engine (and a new Headway), so neither finds a prompt
cached or has seen the traffic before; the model is loaded first; and sampling is greedy. The two sides
run at the same time, each engine on one thread, so they meet the same noise. That takes two cores.

The draw is uniform over the conversations in the five files of real people's prompts, with none
repeated. Its only filter is on the prompt's size: one core reads some 200 tokens a second, so a
single long conversation would take as long as the rest of its burst.

The `batching` part uses the prompts of `headway bench` instead. llama-server is so slow on one core that
half of a burst of 80 real ones is still waiting after the 600 s for which a request may.
"""

import asyncio
import contextlib
import json
import random
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click

from benchmarks.conversations import Prompt, read_conversations, shuffled_prompts
from policies.simulation.report import SHORT_TOKENS, Row, size
from sidecar.tools.bench.endpoint import Endpoint
from sidecar.tools.bench.replay import replay, warm_up
from sidecar.tools.bench.workload import Request, bundled_bodies
from testbed import servers

FORMAT_VERSION = 1
MODEL = "smol"
SIDES = ("direct", "headway")

MAX_SHORT_LATENCY_RATIO = 0.40
MAX_BURST_TIME_RATIO = 1.05


@dataclass(frozen=True, slots=True)
class Part:
    engine: str
    slots: int
    bursts: Sequence[int]
    requests: int
    min_throughput_ratio: float | None = None
    judges_latency: bool = True
    bundled_prompts: bool = False


PARTS = {
    "latency": Part("Ollama", slots=1, bursts=(1, 2, 3), requests=40),
    "throughput": Part(
        "Ollama", slots=4, bursts=(1,), requests=24, min_throughput_ratio=0.95, judges_latency=False
    ),
    "batching": Part(
        "llama-server", slots=4, bursts=(1,), requests=60, min_throughput_ratio=0.97, bundled_prompts=True
    ),
}


@dataclass(frozen=True, slots=True)
class Run:
    """One burst on one side."""

    slots: int
    burst: int
    side: str
    prompts: Sequence[Prompt]
    rows: Sequence[Row]
    engine_cpu_s: float  # tells an engine left idle from one that a busy machine slowed

    @property
    def duration_s(self) -> float:
        return max(row.arrival_s + row.latency_s for row in self.rows)

    @property
    def output_tokens(self) -> int:
        return sum(row.output_tokens for row in self.rows)


@dataclass(frozen=True, slots=True)
class Pair:
    direct: Run
    headway: Run


def bundled_prompts(seed: int) -> list[Prompt]:
    bodies = enumerate(bundled_bodies())
    prompts = [
        Prompt(str(number), "bench", [{"role": "user", "content": body["prompt"]}]) for number, body in bodies
    ]
    random.Random(seed).shuffle(prompts)
    return prompts


def run_burst(part: Part, burst: int, side: str, prompts: Sequence[Prompt], max_tokens: int) -> Run:
    settings = {"max_tokens": max_tokens, "temperature": 0}
    workload = [Request(0.0, {"messages": prompt.messages, **settings}) for prompt in prompts]
    with contextlib.ExitStack() as stack:
        engine: servers.Server
        if part.engine == "Ollama":
            engine = ollama = stack.enter_context(servers.Ollama(slots=part.slots))
            ollama.load(MODEL)
        else:
            engine = stack.enter_context(servers.LlamaServer(slots=part.slots, unquantized=True))
        front = stack.enter_context(servers.Headway(engine.url)) if side == "headway" else engine
        endpoint = Endpoint(front.url, MODEL)
        asyncio.run(warm_up(endpoint, workload))
        cpu_before_s = engine.cpu_s()
        rows = asyncio.run(replay(endpoint, workload))
        return Run(part.slots, burst, side, prompts, rows, engine.cpu_s() - cpu_before_s)


def describe_run(run: Run) -> str:
    prompt_tokens = sum(row.prompt_tokens or 0 for row in run.rows)
    failures = "".join(f"\n    {run.prompts[row.request].id}: {row.error}" for row in run.rows if row.error)
    return (
        f"  {run.side:<8}{run.duration_s:6.1f} s, engine CPU {run.engine_cpu_s:.1f} s, "
        f"{prompt_tokens} tokens in, {run.output_tokens} out{failures}"
    )


def compare(part: Part, pairs: Sequence[Pair]) -> Iterator[str]:
    """Headway against direct, over the requests of all of `pairs` together."""
    twins = [twin for pair in pairs for twin in zip(pair.direct.rows, pair.headway.rows, strict=True)]
    same = sum(direct.output_tokens == headway.output_tokens for direct, headway in twins)
    yield f"{same} of {len(twins)} answers had the same length on both sides"

    direct_s = sum(pair.direct.duration_s for pair in pairs)
    headway_s = sum(pair.headway.duration_s for pair in pairs)
    if part.min_throughput_ratio:
        direct_rate = sum(pair.direct.output_tokens for pair in pairs) / direct_s
        headway_rate = sum(pair.headway.output_tokens for pair in pairs) / headway_s
        yield _ratio(
            "output tokens a second", headway_rate, direct_rate, f">= {part.min_throughput_ratio:.2f}"
        )
    if not part.judges_latency:
        return

    yield _ratio("whole burst, s", headway_s, direct_s, f"<= {MAX_BURST_TIME_RATIO:.2f}")
    # A request that failed only through Headway never ended: it must not pass for a quick one.
    short = [
        (headway.latency_s if headway.error is None else float("inf"), direct.latency_s)
        for direct, headway in twins
        if size(direct) == "short"
    ]
    if short:
        headway_p50_s, direct_p50_s = map(statistics.median, zip(*short, strict=True))
        what = f"median latency of the {len(short)} under {SHORT_TOKENS} tokens, s"
        yield _ratio(what, headway_p50_s, direct_p50_s, f"<= {MAX_SHORT_LATENCY_RATIO:.2f}")


def _ratio(what: str, headway: float, direct: float, target: str) -> str:
    return f"{what}: {headway:.1f} / {direct:.1f} direct = {headway / direct:.3f} (target {target})"


def run_as_json(run: Run) -> dict[str, Any]:
    """Times count from the start of the burst. A client sees no start before its first token."""
    requests = [
        {
            "id": prompt.id,
            "source": prompt.source,
            **asdict(row),
            "first_token_s": None if row.ttft_s is None else row.arrival_s + row.ttft_s,
            "finish_s": row.arrival_s + row.latency_s,
        }
        for prompt, row in zip(run.prompts, run.rows, strict=True)
    ]
    facts = {"slots": run.slots, "burst": run.burst, "side": run.side, "engine_cpu_s": run.engine_cpu_s}
    return facts | {"requests": requests}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="Rows, as JSON.")
@click.option("--part", "part_names", type=click.Choice(list(PARTS)), multiple=True, help="Default: all.")
@click.option(
    "--burst",
    "bursts",
    type=click.IntRange(min=1),
    multiple=True,
    help="Default: 1, 2 and 3 for latency; 1 for the others.",
)
@click.option(
    "--requests",
    type=click.IntRange(min=1),
    help="Default: 40 a burst for latency, 24 for throughput, 60 for batching.",
)
@click.option("--max-tokens", type=click.IntRange(min=1), default=512, help="Every request's limit.")
@click.option("--max-prompt-bytes", type=click.IntRange(min=1), default=2000)
@click.option("--seed", default=0)
def main(
    data_dir: Path,
    out: Path,
    part_names: Sequence[str],
    bursts: Sequence[int],
    requests: int | None,
    max_tokens: int,
    max_prompt_bytes: int,
    seed: int,
) -> None:
    if not servers.are_installed():
        raise click.ClickException(servers.NOT_INSTALLED)
    parts = [
        replace(part, bursts=bursts or part.bursts, requests=requests or part.requests)
        for name, part in PARTS.items()
        if not part_names or name in part_names
    ]
    conversations = read_conversations(data_dir)
    prompts = shuffled_prompts(conversations, max_prompt_bytes, seed)
    click.echo(f"{len(prompts)} of {len(conversations)} conversations fit in {max_prompt_bytes} bytes")
    if any(max(part.bursts) * part.requests > len(prompts) for part in parts):
        raise click.UsageError("that is too few for these bursts")

    settings = {"model": MODEL, "max_tokens": max_tokens, "max_prompt_bytes": max_prompt_bytes, "seed": seed}
    saved: list[dict[str, Any]] = []

    def save() -> None:
        out.write_text(json.dumps({"version": FORMAT_VERSION, **settings, "runs": saved}, indent=1) + "\n")

    try:
        save()
    except OSError as error:
        raise click.BadParameter(str(error), param_hint="--out") from error

    for part in parts:
        pairs = []
        for burst in part.bursts:
            click.echo(f"Burst {burst}, {part.slots}-slot {part.engine}")
            pool_of_part = bundled_prompts(seed) if part.bundled_prompts else prompts
            drawn = pool_of_part[(burst - 1) * part.requests : burst * part.requests]
            with ThreadPoolExecutor() as pool:
                sides = [pool.submit(run_burst, part, burst, side, drawn, max_tokens) for side in SIDES]
            runs = [side.result() for side in sides]
            for run in runs:
                click.echo(describe_run(run))
                saved.append(run_as_json(run))
            save()
            pairs.append(Pair(*runs))
            click.echo("\n".join(f"  {line}" for line in compare(part, pairs[-1:])))
        if len(pairs) > 1:
            click.echo(f"All {len(pairs)} bursts, {part.slots}-slot {part.engine}")
            click.echo("\n".join(f"  {line}" for line in compare(part, pairs)))


if __name__ == "__main__":
    main()
